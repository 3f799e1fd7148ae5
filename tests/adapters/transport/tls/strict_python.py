"""Runs the command line with the TLS defaults of Python 3.13 and later, on any Python."""

import runpy
import ssl

LAUNCHER = ("-m", "tests.adapters.transport.tls.strict_python")

if __name__ == "__main__":
    lenient = ssl.create_default_context

    def strict(*arguments, **options):
        context = lenient(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    ssl.create_default_context = strict
    runpy.run_module("gateway", run_name="__main__")
