def expand(module, device): pass
def expand_for_interpreter(module): pass
