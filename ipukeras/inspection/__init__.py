"""All that ipukeras learns about a module: from an adapter, the real pass, or a disposable copy."""
