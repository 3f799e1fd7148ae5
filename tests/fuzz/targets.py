"""Every target, by name."""

from tests.fuzz import connections, files, links, sites, values, web

TARGETS = connections.TARGETS | web.TARGETS | links.TARGETS | sites.TARGETS | values.TARGETS | files.TARGETS
