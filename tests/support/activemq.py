"""ActiveMQ Classic from Debian's package, as a real process on loopback."""

from pathlib import Path

from tests.support.install import debian_program
from tests.support.peers import Peer
from tests.support.process import Process

_HOME = Path("/usr/share/activemq")
_CONFIG = """<beans xmlns="http://www.springframework.org/schema/beans"
  xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
  xsi:schemaLocation="http://www.springframework.org/schema/beans
    http://www.springframework.org/schema/beans/spring-beans-2.0.xsd
    http://activemq.apache.org/schema/core http://activemq.apache.org/schema/core/activemq-core.xsd">
<broker xmlns="http://activemq.apache.org/schema/core" useJmx="false" dataDirectory="{folder}/data">
  <persistenceAdapter><kahaDB directory="{folder}/data/kahadb" journalMaxFileLength="8mb"/></persistenceAdapter>
  <plugins>
    <simpleAuthenticationPlugin><users>
      <authenticationUser username="admin" password="admin" groups="admins,users"/>
      <authenticationUser username="guest" password="guest" groups="users"/>
    </users></simpleAuthenticationPlugin>
    <authorizationPlugin><map><authorizationMap><authorizationEntries>
      <authorizationEntry queue=">" read="admins" write="admins" admin="admins"/>
      <authorizationEntry topic=">" read="admins" write="admins" admin="admins"/>
      <authorizationEntry topic="ActiveMQ.Advisory.>" read="users" write="users" admin="users"/>
    </authorizationEntries></authorizationMap></map></authorizationPlugin>
  </plugins>
  {config}
  <transportConnectors>
    <transportConnector name="openwire" uri="tcp://127.0.0.1:{openwire}"/>
    <transportConnector name="stomp" uri="stomp://127.0.0.1:{port}?wireFormat.maxFrameSize={max_frame}"/>
  </transportConnectors>
</broker>
</beans>"""
_LOGGING = (
    "log4j.rootLogger=INFO, console",
    "log4j.appender.console=org.apache.log4j.ConsoleAppender",
    "log4j.appender.console.layout=org.apache.log4j.SimpleLayout",
)


class ActiveMQ(Peer):
    """admin/admin may do anything, and guest/guest only log in. `config` goes inside `<broker>`."""

    PROTOCOLS = ("stomp", "openwire")
    MAX_FRAME = 4 << 20

    @property
    def url(self) -> str:
        return f"stomp://admin:admin@127.0.0.1:{self.port()}"

    def _install(self) -> Path:
        debian_program("activemq")
        return debian_program("java", "default-jre-headless")

    def _spawn(self) -> Process:
        ports = {"port": self.port(), "openwire": self.port("openwire")}
        settings = _CONFIG.format(folder=self.folder, config=self.config, max_frame=self.MAX_FRAME, **ports)
        command = [
            self._program,
            *("-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"),  # for a quick start on a small machine
            f"-Dactivemq.home={_HOME}",
            f"-Dactivemq.base={self.folder}",
            f"-Dlog4j.configuration=file:{self._write('log4j.properties', *_LOGGING)}",
            # Else it finds its name by opening a port on every interface.
            *("-Dactivemq.idgenerator.hostname=localhost", f"-Dactivemq.idgenerator.localport={self.port()}"),
            *("-jar", _HOME / "bin/activemq.jar", "start", f"xbean:file:{self._write('activemq.xml', settings)}"),
        ]
        return Process(command, self._log)

    def _has_started(self, log: str) -> bool:
        return "Connector stomp started" in log and ") started" in log
