"""Certificate authorities and what they sign, as PEM files."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from itertools import count
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

LOOPBACK = (x509.IPAddress(ip_address("127.0.0.1")), x509.DNSName("localhost"))


class Issued(NamedTuple):
    cert: Path
    key: Path

    @property
    def yaml(self):
        return f"cert: {self.cert}, key: {self.key}"


class Authority:
    def __init__(self, folder, name="authority", parent=None, has_key_usage=True):
        """With `parent` it is an intermediate one. A plain `openssl req -x509` leaves the key usage out."""
        self._folder, self._name, self._numbers = folder, name, count()
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.file = folder / f"{name}.pem"
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        extensions = [x509.BasicConstraints(True, None), *([usage] if has_key_usage else [])]
        (parent or self)._sign(self.file, name, self._key, extensions, 1)

    def issue(self, name="a server", alternatives=LOOPBACK, expired=False):
        key, stem = ec.generate_private_key(ec.SECP256R1()), f"{self._name}-{next(self._numbers)}"
        issued = Issued(self._folder / f"{stem}.pem", self._folder / f"{stem}.key")
        extensions = [x509.SubjectAlternativeName(alternatives)] if alternatives else []
        self._sign(issued.cert, name, key, extensions, -1 if expired else 1)
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        issued.key.write_bytes(key.private_bytes(*form))
        return issued

    def trusting(self, own=None):
        """A client's context, with `own` as its certificate."""
        context = ssl.create_default_context(cafile=self.file)
        if own:
            context.load_cert_chain(*own)
        return context

    def _sign(self, file, name, key, extensions, days_left):
        subject, issuer = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, n)]) for n in (name, self._name))
        now = datetime.now(UTC)
        validity = now - timedelta(days=2), now + timedelta(days=days_left)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *validity)
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in extensions + identifiers:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        file.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
