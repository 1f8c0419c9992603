import platform

# Qualcomm's compiler and emulator exist only for x86-64 Linux, and nothing here works without them.
if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
    collect_ignore_glob = ["test_*.py"]
