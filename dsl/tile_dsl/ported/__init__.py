"""The modules of TileLang and TVM that kernels import beside the language. `modules.py` gives them their names."""
