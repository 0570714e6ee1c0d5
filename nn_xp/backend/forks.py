"""Keep a fork from copying a lock that another thread holds, which the child would wait on."""

import os
import threading

# Held while llvmlite is imported or at work. A fork waits for it.
UNFORKED = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=UNFORKED.acquire, after_in_parent=UNFORKED.release, after_in_child=UNFORKED.release
    )
