"""The machine that is switched on. Like the CUDA driver, there is one for the process."""

machine = None


def require():
    if machine is None:
        raise RuntimeError("A simulated GPU was used outside `with Machine()`")
    return machine
