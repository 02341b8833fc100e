"""Standard scientific curves in their usual units and parametrisations.

The corpus is model-written, without reference to the solver. No formula is rescaled or guarded
against overflow, and `x` includes zero wherever an experiment would.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

GAS_CONSTANT = 8.314462618  # J / (mol K)
PLANCK_CONSTANT = 6.62607015e-34  # J s
BOLTZMANN_CONSTANT = 1.380649e-23  # J / K
SPEED_OF_LIGHT = 299792458.0  # m / s
THERMAL_VOLTAGE = 0.025852  # V, at 300 K


@dataclass(frozen=True, eq=False)
class Curve:
    """A model function and the simulated experiment that measures it.

    Attributes:
        name: A unique identifier.
        function: `function(xp, x, **params)`, where `xp` is `numpy` or `jax.numpy`.
        truth: The parameters that generate the data, in the order of the function's signature.
        x: The values of the independent variable, as a read-only 1-D float array.
        noise: The absolute standard deviation of the Gaussian noise on `y`.
    """

    name: str
    function: Callable[..., Any]
    truth: dict[str, float]
    x: np.ndarray
    noise: float


_registry: list[Curve] = []


def _register_curve(x, *, noise, **truth):
    """Return a decorator that registers `compute_<name>` as the curve `<name>`."""
    x = np.array(x, dtype=float)
    x.flags.writeable = False
    truth = {name: float(value) for name, value in truth.items()}

    def register_function(function):
        name = function.__name__.removeprefix("compute_")
        _registry.append(Curve(name, function, truth, x, float(noise)))
        return function

    return register_function


# Decay and relaxation


@_register_curve(np.linspace(0, 3000, 61), noise=100, amplitude=5000, tau=650)
def compute_decay_time_constant(xp, x, amplitude, tau):
    """Counts against time in s."""
    return amplitude * xp.exp(-x / tau)


@_register_curve(np.linspace(0, 3000, 31), noise=5e-5, c0=2.5e-3, rate=1.2e-3)
def compute_decay_rate(xp, x, c0, rate):
    """Concentration in mol/L against time in s."""
    return c0 * xp.exp(-rate * x)


@_register_curve(np.linspace(0, 25e-9, 120), noise=150, amplitude=12000, tau=4.1e-9, offset=600)
def compute_decay_time_constant_offset(xp, x, amplitude, tau, offset):
    """Fluorescence counts against time in s."""
    return amplitude * xp.exp(-x / tau) + offset


@_register_curve(np.linspace(0, 1800, 46), noise=0.015, amplitude=0.85, rate=3e-3, offset=0.12)
def compute_decay_rate_offset(xp, x, amplitude, rate, offset):
    """Absorbance against time in s."""
    return amplitude * xp.exp(-rate * x) + offset


@_register_curve(np.linspace(0, 1500, 151), noise=90, a1=6000, tau1=40, a2=2500, tau2=480)
def compute_biexponential(xp, x, a1, tau1, a2, tau2):
    """Counts against time in s."""
    return a1 * xp.exp(-x / tau1) + a2 * xp.exp(-x / tau2)


@_register_curve(np.geomspace(0.5, 3000, 60), noise=3e4, modulus=2e6, tau=180, beta=0.6)
def compute_stretched_exponential(xp, x, modulus, tau, beta):
    """Relaxation modulus in Pa against time in s."""
    return modulus * xp.exp(-((x / tau) ** beta))


@_register_curve(np.linspace(0, 3000, 51), noise=0.8, ambient=295, initial=363, rate=1.4e-3)
def compute_newton_cooling(xp, x, ambient, initial, rate):
    """Temperature in K against time in s."""
    return ambient + (initial - ambient) * xp.exp(-rate * x)


@_register_curve(np.linspace(0, 2.5e-3, 80), noise=0.08, voltage=5, capacitance=4.7e-8)
def compute_rc_charging(xp, x, voltage, capacitance):
    """Voltage in V against time in s, through a 10 kΩ resistor."""
    return voltage * (1 - xp.exp(-x / (10e3 * capacitance)))


@_register_curve(
    [0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 10, 12, 18, 24], noise=0.15, ka=1.5, ke=0.12, volume=32
)
def compute_bateman(xp, x, ka, ke, volume):
    """Plasma concentration in mg/L against time in h, after an oral dose of 320 mg."""
    return 320 * ka / (volume * (ka - ke)) * (xp.exp(-ke * x) - xp.exp(-ka * x))


# Growth


@_register_curve(np.linspace(0, 300, 21), noise=4e5, n0=2e5, rate=0.016)
def compute_exponential_growth(xp, x, n0, rate):
    """Cells per mL against time in min."""
    return n0 * xp.exp(rate * x)


@_register_curve(np.arange(1850, 2021, 5), noise=5e5, capacity=3.4e7, rate=0.045, midpoint=1935)
def compute_logistic_growth(xp, x, capacity, rate, midpoint):
    """Population against calendar year."""
    return capacity / (1 + xp.exp(-rate * (x - midpoint)))


@_register_curve(np.linspace(0, 120, 31), noise=45, asymptote=2400, displacement=5.5, rate=0.05)
def compute_gompertz_growth(xp, x, asymptote, displacement, rate):
    """Tumour volume in mm³ against time in days."""
    return asymptote * xp.exp(-displacement * xp.exp(-rate * x))


@_register_curve(np.repeat(np.arange(1, 16), 3), noise=15, length=850, rate=0.24, t0=-0.6)
def compute_von_bertalanffy(xp, x, length, rate, t0):
    """Fish length in mm against age in years."""
    return length * (1 - xp.exp(-rate * (x - t0)))


@_register_curve(np.linspace(100, 9000, 45), noise=0.02, scale=4200, shape=2.3)
def compute_weibull_cdf(xp, x, scale, shape):
    """Fraction of components that have failed against time in h."""
    return 1 - xp.exp(-((x / scale) ** shape))


# Binding and dose response


@_register_curve(np.geomspace(2e-6, 1e-3, 16), noise=6e-9, vmax=3.2e-7, km=4.5e-5)
def compute_michaelis_menten(xp, x, vmax, km):
    """Reaction rate in mol/(L s) against substrate concentration in mol/L."""
    return vmax * x / (km + x)


@_register_curve(np.geomspace(2, 20000, 28), noise=1.5, vmax=140, km=65, ki=1800)
def compute_substrate_inhibition(xp, x, vmax, km, ki):
    """Reaction rate in nmol/min against substrate concentration in µmol/L."""
    return vmax * x / (km + x + x**2 / ki)


@_register_curve(np.linspace(0, 5e5, 26), noise=0.07, capacity=4.6, affinity=1.8e-5)
def compute_langmuir(xp, x, capacity, affinity):
    """Adsorbed amount in mol/kg against pressure in Pa."""
    return capacity * affinity * x / (1 + affinity * x)


@_register_curve(np.geomspace(1e-10, 1e-7, 24), noise=80, bmax=4200, kd=3e-9, n=1.7)
def compute_hill(xp, x, bmax, kd, n):
    """Bound ligand in counts per minute against concentration in mol/L."""
    return bmax * x**n / (kd**n + x**n)


@_register_curve(
    np.repeat([0, *np.geomspace(1e-10, 1e-5, 11)], 3),
    noise=900,
    bottom=2500,
    top=48000,
    ic50=4e-8,
    slope=1.2,
)
def compute_four_parameter_logistic_zero_dose(xp, x, bottom, top, ic50, slope):
    """Luminescence counts against dose in mol/L, with an untreated control."""
    return bottom + (top - bottom) / (1 + (x / ic50) ** slope)


@_register_curve(
    np.repeat(np.linspace(-10, -4, 13), 2), noise=2.5, bottom=8, top=97, log_ec50=-7.2, slope=0.9
)
def compute_four_parameter_logistic_log_dose(xp, x, bottom, top, log_ec50, slope):
    """Response in percent against log10 of the dose in mol/L."""
    return bottom + (top - bottom) / (1 + 10 ** ((log_ec50 - x) * slope))


@_register_curve(np.arange(-90, 31, 5), noise=2.5e-10, gmax=1.2e-8, v_half=-32, slope=7.5)
def compute_boltzmann_sigmoid(xp, x, gmax, v_half, slope):
    """Conductance in S against membrane potential in mV."""
    return gmax / (1 + xp.exp((v_half - x) / slope))


# Power laws


@_register_curve(np.geomspace(20, 5e5, 40), noise=5, coefficient=0.019, exponent=0.75)
def compute_power_law(xp, x, coefficient, exponent):
    """Metabolic rate in W against body mass in g."""
    return coefficient * x**exponent


@_register_curve(np.linspace(0, 0.6, 25), noise=0.007, coefficient=1.38, exponent=2.5)
def compute_power_law_from_zero(xp, x, coefficient, exponent):
    """Discharge over a weir in m³/s against head in m, starting at zero head."""
    return coefficient * x**exponent


@_register_curve(np.geomspace(0.1, 1000, 40), noise=2, consistency=4.2, index=0.48, yield_stress=25)
def compute_power_law_offset(xp, x, consistency, index, yield_stress):
    """Herschel-Bulkley shear stress in Pa against shear rate in 1/s."""
    return yield_stress + consistency * x**index


# Peaks


@_register_curve(
    np.linspace(480, 580, 101), noise=60, height=2800, centre=532, sigma=6.5, baseline=350
)
def compute_gaussian_peak(xp, x, height, centre, sigma, baseline):
    """Counts against wavelength in nm."""
    return height * xp.exp(-((x - centre) ** 2) / (2 * sigma**2)) + baseline


@_register_curve(
    np.linspace(2.82e9, 2.92e9, 126),
    noise=8e-5,
    height=4e-3,
    centre=2.872e9,
    gamma=5e6,
    baseline=6e-4,
)
def compute_lorentzian_peak(xp, x, height, centre, gamma, baseline):
    """Detector voltage in V against frequency in Hz."""
    return height * gamma**2 / ((x - centre) ** 2 + gamma**2) + baseline


@_register_curve(
    np.linspace(27.4, 29.4, 161),
    noise=130,
    height=9000,
    centre=28.44,
    fwhm=0.22,
    eta=0.45,
    baseline=420,
)
def compute_pseudo_voigt_peak(xp, x, height, centre, fwhm, eta, baseline):
    """Diffracted counts against 2θ in degrees."""
    lorentzian = 1 / (1 + 4 * ((x - centre) / fwhm) ** 2)
    gaussian = xp.exp(-4 * xp.log(2) * ((x - centre) / fwhm) ** 2)
    return height * (eta * lorentzian + (1 - eta) * gaussian) + baseline


@_register_curve(
    np.linspace(560, 760, 160), noise=25, area=30000, centre=662, sigma=11, slope=-0.9, offset=800
)
def compute_gaussian_peak_linear_baseline(xp, x, area, centre, sigma, slope, offset):
    """Counts per keV against gamma-ray energy in keV."""
    peak = area / (sigma * xp.sqrt(2 * xp.pi)) * xp.exp(-0.5 * ((x - centre) / sigma) ** 2)
    return peak + slope * x + offset


@_register_curve(
    np.linspace(380, 560, 181),
    noise=0.012,
    height1=0.82,
    centre1=445,
    sigma1=13,
    height2=0.5,
    centre2=482,
    sigma2=16,
)
def compute_overlapping_peaks(xp, x, height1, centre1, sigma1, height2, centre2, sigma2):
    """Absorbance against wavelength in nm."""
    first = height1 * xp.exp(-((x - centre1) ** 2) / (2 * sigma1**2))
    second = height2 * xp.exp(-((x - centre2) ** 2) / (2 * sigma2**2))
    return first + second


# Oscillations


@_register_curve(
    np.linspace(0, 0.08, 160), noise=0.15, amplitude=2.4, frequency=50, phase=0.7, offset=1.65
)
def compute_sinusoid(xp, x, amplitude, frequency, phase, offset):
    """Voltage in V against time in s."""
    return amplitude * xp.sin(2 * xp.pi * frequency * x + phase) + offset


@_register_curve(
    np.linspace(0, 12, 200), noise=1.5e-3, amplitude=0.045, tau=4, omega=3.8, phase=0.4
)
def compute_damped_oscillation(xp, x, amplitude, tau, omega, phase):
    """Displacement in m against time in s."""
    return amplitude * xp.exp(-x / tau) * xp.cos(omega * x + phase)


# Thermal and electrical laws


@_register_curve(np.linspace(290, 350, 25), noise=2e-3, prefactor=1e7, activation_energy=52000)
def compute_arrhenius(xp, x, prefactor, activation_energy):
    """Rate constant in 1/s against temperature in K."""
    return prefactor * xp.exp(-activation_energy / (GAS_CONSTANT * x))


@_register_curve(np.linspace(275, 440, 80), noise=1500, a=10.196, b=1730.6, c=-39.72)
def compute_antoine(xp, x, a, b, c):
    """Vapour pressure of water in Pa against temperature in K.

    The noise is 0.2% of the range, because `c` is poorly determined at 1%.
    """
    return 10 ** (a - b / (x + c))


@_register_curve(np.linspace(300, 2500, 111), noise=0.03, scale=6.8e-14, temperature=5780)
def compute_planck(xp, x, scale, temperature):
    """Spectral irradiance in W/(m² nm) against wavelength in nm."""
    wavelength = x * 1e-9
    exponent = PLANCK_CONSTANT * SPEED_OF_LIGHT / (wavelength * BOLTZMANN_CONSTANT * temperature)
    return scale * 2 * PLANCK_CONSTANT * SPEED_OF_LIGHT**2 / wavelength**5 / (xp.exp(exponent) - 1)


@_register_curve(np.linspace(0.4, 0.72, 41), noise=1.5e-4, saturation_current=2.5e-9, ideality=1.8)
def compute_diode(xp, x, saturation_current, ideality):
    """Current in A against forward voltage in V."""
    return saturation_current * (xp.exp(x / (ideality * THERMAL_VOLTAGE)) - 1)


CURVES: tuple[Curve, ...] = tuple(_registry)
