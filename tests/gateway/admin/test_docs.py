"""The page at `/docs`."""

import base64
import hashlib
import re


def test_the_policy_allows_just_the_style_and_the_script_in_the_page(make_site):
    answer = make_site("site: docs").http("GET", "/docs")
    for tag, word in (("style", b"color-scheme"), ("script", b"onsubmit")):
        (source,) = re.findall(rf"(?s)<{tag}>(.*?)</{tag}>".encode(), answer.body)
        digest = base64.b64encode(hashlib.sha256(source).digest()).decode()
        assert word in source
        assert f"{tag}-src 'sha256-{digest}';" in answer.headers["content-security-policy"]
