"""Secrets that can be recognised, however they are spelt."""

import base64

_known = {}


def marker(name, length=0):
    """A secret that says, when it is found, which one it is."""
    return watch(name, f"Zq7{name.title().replace(' ', '')}Xk9".ljust(length, "y"))


def watch(name, secret):
    _known[name] = [form.lower() for form in _spellings(secret)]
    return secret


def _spellings(secret):
    raw = secret.encode()
    yield secret
    yield raw.hex()
    # Within longer base64, such as a Basic login, it can begin at any of three offsets.
    for skipped in range(3):
        whole_groups = raw[skipped:][: (len(raw) - skipped) // 3 * 3]
        yield base64.b64encode(whole_groups).decode()


def leaks_in(text):
    """Each line that shows a secret, by the secret's name."""
    lowered = text.lower()
    shown = {name: form for name, forms in _known.items() for form in forms if form in lowered}
    return {
        name: next(line for line in text.splitlines() if form in line.lower())[:400] for name, form in shown.items()
    }
