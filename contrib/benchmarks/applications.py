"""The `hpcc` and `lammps` parts: whole programs under Open MPI, on rucx and on UCX.

Each checks its own results. The share of time in MPI is from a further run, since measuring it
slows a program down.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import mean

from open_mpi import launch
from rig import HERE, BenchError, Costs, Library, Rig, find, run
from tables import cost, ratio, table

# Runs a program on a library, with more to preload, and gives its costs and its output.
Job = Callable[[Library, Sequence[Path]], tuple[Costs, str]]

# The parts of HPC Challenge that communicate: each one's name in the summary, and its unit.
HPCC_RESULTS = {
    "HPL": ("HPL_Tflops", "Tflop/s"),
    "PTRANS": ("PTRANS_GBs", "GB/s"),
    "RandomAccess": ("MPIRandomAccess_GUPs", "GUP/s"),
    "FFT": ("MPIFFT_Gflops", "Gflop/s"),
    "Ping-pong latency": ("AvgPingPongLatency_usec", "µs"),
    "Ping-pong bandwidth": ("AvgPingPongBandwidth_GBytes", "GB/s"),
    "Natural ring latency": ("NaturallyOrderedRingLatency_usec", "µs"),
    "Natural ring bandwidth": ("NaturallyOrderedRingBandwidth_GBytes", "GB/s"),
    "Random ring latency": ("RandomlyOrderedRingLatency_usec", "µs"),
    "Random ring bandwidth": ("RandomlyOrderedRingBandwidth_GBytes", "GB/s"),
}
# Its input is read by position, a value a line: two ignored lines, the output, one matrix of order
# 1,500 in blocks of 80 on a 1 by 2 grid, HPL's usual algorithms, and nothing more for PTRANS.
HPCC_INPUT = "- - out 8 1 1500 1 80 0 1 1 2 16.0 1 2 1 4 1 2 1 1 1 1 1 1 2 64 0 0 1 8 - 0 0 0 0"

# A Lennard-Jones liquid with so few atoms a rank that the ghosts outnumber them.
LAMMPS_INPUT = """
lattice fcc 0.8442
region box block 0 {cells} 0 {cells} 0 {cells}
create_box 1 box
create_atoms 1 box
mass 1 1
velocity all create 1.44 1 loop geom
pair_style lj/cut 1.1225
pair_coeff 1 1 1 1
comm_modify cutoff 2.8
neigh_modify every 5 delay 0 check no
fix moving all nve
thermo_style custom step etotal
run {steps}
"""
LAMMPS_CELLS, LAMMPS_ATOM_STEPS = (4, 8), 8_000_000


def compare(rig: Rig, job: Job, text: Callable[[str, float], str]) -> Iterator[str]:
    """The table of `job`'s results, which `text` writes from their names and costs."""
    rounds = rig.beside_ucx(lambda library: job(library, ())[0])
    rows = (
        [
            case[0],
            *(text(case[0], cost(rounds, name, case)) for name in rounds),
            f"{ratio(rounds, 'UCX', case):.2f}",
        ]
        for case in rounds["rucx"][0]
    )
    yield table(["Result", *rounds, "Ratio to UCX"], rows)

    timer, shares = rig.scratch / "mpi_share.so", []
    run(["mpicc.openmpi", "-O2", "-shared", "-fPIC", HERE / "programs/mpi_share.c", "-o", timer])
    for library in (rig.rucx, rig.ucx):
        ranks = re.findall(r"^share (\S+)$", job(library, [timer])[1], re.MULTILINE)
        if not ranks:
            raise BenchError(f"no rank on {library.name} gave its time in MPI")
        shares.append(f"{mean(map(float, ranks)):.0%} on {library.name}")
    yield f"The share of time in MPI is {' and '.join(shares)}."


def hpcc(rig: Rig) -> Iterator[str]:
    (rig.scratch / "hpccinf.txt").write_text("\n".join(HPCC_INPUT.split()) + "\n")
    report = rig.scratch / "hpccoutf.txt"

    def as_cost(name: str, value: float) -> float:
        """Turns a result into a cost, or back."""
        return value if HPCC_RESULTS[name][1] == "µs" else 1 / value

    def job(library: Library, preloads: Sequence[Path]) -> tuple[Costs, str]:
        report.unlink(missing_ok=True)
        program = ["env", f"--chdir={rig.scratch}", "OPENBLAS_NUM_THREADS=1", "hpcc"]
        output, summary = launch(rig, library, program, preloads=preloads), report.read_text()
        find("^Success=1$", summary)
        costs = {
            (name, 0): as_cost(name, float(find(rf"^{key}=(\S+)$", summary)[1]))
            for name, (key, _) in HPCC_RESULTS.items()
        }
        return costs, output

    return compare(rig, job, lambda name, it: f"{as_cost(name, it):.3g} {HPCC_RESULTS[name][1]}")


def lammps(rig: Rig) -> Iterator[str]:
    script = rig.scratch / "in.liquid"
    energies: dict[int, float] = {}

    def job(library: Library, preloads: Sequence[Path]) -> tuple[Costs, str]:
        costs: Costs = {}
        outputs = []
        for cells in LAMMPS_CELLS:
            atoms = 4 * cells**3
            steps = rig.repeats(LAMMPS_ATOM_STEPS // atoms)
            script.write_text(LAMMPS_INPUT.format(cells=cells, steps=steps))
            output = launch(rig, library, ["lmp", "-log", "none", "-in", script], preloads=preloads)
            energy = float(find(rf"^ *{steps} +(\S+) *$", output)[1])
            if not math.isclose(energies.setdefault(atoms, energy), energy, rel_tol=1e-6):
                raise BenchError(f"the energy is {energy} on {library.name}, not {energies[atoms]}")
            seconds = float(find(r"^Loop time of (\S+) on 2 procs", output)[1])
            costs[f"A step of {atoms} atoms", 0] = seconds / steps * 1e6
            outputs.append(output)
        return costs, "\n".join(outputs)

    return compare(rig, job, lambda _, micros: f"{micros:.1f} µs")
