"""Formulas: kernels written as plain sums. From them come tile programs, and further formulas for their derivatives."""
