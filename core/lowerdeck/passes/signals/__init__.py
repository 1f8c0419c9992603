"""The passes for complex numbers, Fourier transforms and power spectra."""
