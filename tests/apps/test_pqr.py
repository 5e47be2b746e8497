"""Which atoms of a PQR file count: frames, models, alternate locations, and PDB files."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

from support.reference import KT_PER_E

POINT = np.array([-20.0, -15.0, -10.0])


@dataclass
class Atom:
    name: str
    residue: str
    number: int
    position: np.ndarray
    charge: float
    chain: str = " "
    location: str = " "
    radius: float = 1.5


def peptide(seed, residues=4):
    rng = np.random.default_rng(seed)
    return [
        Atom(name, "ASN", n, rng.uniform(0, 15, 3).round(3), round(rng.uniform(-1, 1), 2))
        for n in range(1, residues + 1)
        for name in ["N", "CA", "HD21", "OD1"]
    ]


def moved(atoms, by, **changes):
    return [replace(atom, position=atom.position + by, **changes) for atom in atoms]


def waters(numbers):
    sites = [("OW", 0.0, -0.8), ("HW1", 0.75, 0.4), ("HW2", -0.75, 0.5)]
    return [
        Atom(name, "SOL", n % 10_000, 3.0 * np.array([n % 50, n // 50 % 50, n // 2500]) + dx, q)
        for n in numbers
        for name, dx, q in sites
    ]


def records(atoms, first=1, numbers="{:8.4f}{:7.4f}"):
    line = "ATOM  {:5d} {:4}{}{:>3} {}{:4d}    {:8.3f}{:8.3f}{:8.3f}" + numbers + "\n"
    return "".join(
        line.format(
            serial % 100_000, a.name if len(a.name) == 4 else f" {a.name}", a.location, a.residue,
            a.chain, a.number, *a.position, a.charge, a.radius,
        )
        for serial, a in enumerate(atoms, first)
    )  # fmt: skip


def squeezed(text):
    return re.sub(" +", " ", text)


def coulomb(run, text, *options, code=0):
    (run.folder / "in.pqr").write_text(text)
    grid = [f"--origin={','.join(map(str, POINT))}", "--counts=1,1,1", "--devices=cpu:1"]
    return run("coulomb", "in.pqr", "-o", "map.npy", *grid, *options, code=code)


def assert_reads(run, text, atoms, *options):
    job = coulomb(run, text, *options)
    terms = np.array([KT_PER_E * a.charge / np.linalg.norm(a.position - POINT) for a in atoms])
    assert f"atoms: {len(atoms)}\n" in job.stdout and "warning" not in job.stderr
    assert abs(np.load(run.folder / "map.npy").item() - terms.sum()) < 1e-5 * np.abs(terms).sum()


A, B = peptide(1), peptide(2, residues=5)
NEAR, FAR = moved(A, 0.25), moved(A, 30)
SODIUM = [Atom("NA", "NA", 1, np.zeros(3), 1.0)]
LIGAND = [replace(atom, residue="LIG", number=9) for atom in B[:4]]
POSE = moved(LIGAND, 6)
RECHARGED = [replace(atom, charge=atom.charge + 0.01) for atom in NEAR]
RENAMED = [*FAR[:2], replace(FAR[2], name="HD22"), *FAR[3:]]
DIMERS = [A + FAR, moved(A + FAR, 5)]
WET = [A + waters([7, 8]), FAR + waters([20])]


def model(number, atoms):
    return f"MODEL {number:8}\n{records(atoms)}ENDMDL\n"


# The file, the atoms of its second frame, and all its atoms.
FRAMES = {
    **{
        f"ended by {end!r}": (records(A) + end + records(FAR) + end, FAR, A + FAR)
        for end in ["END\n", "ENDMDL\n", "TER\n", ""]
    },
    "models": (model(1, A) + model(2, NEAR), NEAR, A + NEAR),
    "each model 1": (model(1, A) + model(1, FAR), FAR, A + FAR),
    "numbered through": (records(A + NEAR), NEAR, A + NEAR),
    "numbered through END": (records(A) + "END\n" + records(FAR, 17), FAR, A + FAR),
    "other charges": (records(A) + records(RECHARGED), RECHARGED, A + RECHARGED),
    "other charges far away": (records(A) + records(far := moved(RECHARGED, 9)), far, A + far),
    "another hydrogen": (records(A) + "END\n" + records(RENAMED), RENAMED, A + RENAMED),
    "one ion": (records(SODIUM) + records(far := moved(SODIUM, 9)), far, SODIUM + far),
    "a dimer": (records(DIMERS[0]) + records(DIMERS[1]), DIMERS[1], DIMERS[0] + DIMERS[1]),
    "other water": (records(WET[0]) + records(WET[1]), WET[1], WET[0] + WET[1]),
    "poses": (records(A + LIGAND) + records(POSE, 17), A + POSE, A + LIGAND + POSE),
}


@pytest.mark.parametrize("name", FRAMES)
def test_frames_are_chosen_or_joined(run_once, name):
    text, second, every = FRAMES[name]
    message = coulomb(run_once, text, code=2).error()
    assert "--model 1" in message and "--join" in message
    assert_reads(run_once, text, second, "--model=2")
    assert_reads(run_once, text, every, "--join")


CHAIN_B = moved(FAR, 0, chain="B")
IONS = [replace(SODIUM[0], position=np.array([n, 0.0, 0.0]) * 4) for n in range(120)]
TERMINI = [replace(atom, location=end) for end, atoms in [("N", A), ("C", FAR)] for atom in atoms]
WHOLE = {
    "two molecules": (records(A) + "END\n" + records(B) + "END\n", A + B),
    "two molecules as model 1": (model(1, A) + model(1, B), A + B),
    "an oligomer": (records(A + FAR + moved(A, 60)), A + FAR + moved(A, 60)),
    "an oligomer with TER": (records(A) + "TER\n" + records(FAR, 17), A + FAR),
    "joined chains": (records(A) + "END\n" + records(CHAIN_B), A + CHAIN_B),
    "ions of one residue": ("TER\n".join(records([a], n) for n, a in enumerate(IONS, 1)), IONS),
    "names of four letters": (records(TERMINI), TERMINI),
}


@pytest.mark.parametrize("name", WHOLE)
def test_the_parts_of_one_system_add_up(run_once, name):
    assert_reads(run_once, *WHOLE[name])


def test_a_box_whose_numbers_wrap_has_no_frames(run_once):
    """Atom 300,001 has the serial number, the residue number and the names of atom 1."""
    box = waters(range(1, 110_001))
    assert_reads(run_once, records(box), box)


@pytest.mark.parametrize("form", [str, squeezed])
def test_alternate_locations_are_chosen_or_joined(run_once, form):
    one, other = moved(A[5:8], 0, location="A"), moved(A[5:8], 2.5, location="B")
    text = form(records(A[:5] + one + other + A[8:]))
    assert "--altloc A or --altloc B" in coulomb(run_once, text, "--join", code=2).error()
    assert_reads(run_once, text, A[:5] + other + A[8:], "--altloc=B")
    assert_reads(run_once, text, A + other, "--altloc=all")
    assert_reads(run_once, form(records(A[:5] + other + A[8:])), A[:5] + other + A[8:])


def test_locations_without_a_letter_are_not_added_up(run_once):
    other = moved(A[5:8], 0.2, location="B")
    text = records(A[:8] + other + A[8:])
    assert "--altloc A or --altloc B" in coulomb(run_once, text, code=2).error()
    assert_reads(run_once, text, A, "--altloc=A")
    assert_reads(run_once, text, A[:5] + other + A[8:], "--altloc=B")
    text = records(A[:8] + moved(A[5:8], 0.2) + A[8:])
    assert "line 6 again" in coulomb(run_once, text, code=2).error()
    assert_reads(run_once, text, A + other, "--altloc=all")


def test_a_receptor_in_a_model_of_its_own_is_not_dropped(run_once):
    text = model(1, A) + model(1, LIGAND) + model(2, POSE)
    assert "belong to every model" in coulomb(run_once, text, "--model=2", code=2).error()


def test_a_choice_that_the_file_lacks_is_refused(run_once):
    text = records(moved(A, 0, location="A") + moved(A, 1, location="B")) * 2
    assert "frames 1 to 2" in coulomb(run_once, text, "--model=3", code=2).error()
    assert "location C" in coulomb(run_once, text, "--model=1", "--altloc=C", code=2).error()


PDB_COLUMNS = "{:6.2f}{:6.2f}"


def test_ions_in_the_columns_of_pdb_are_read(run_once):
    """GROMACS writes a charge and a radius with two decimals each."""
    for name, radius in [("K", 2.37), ("SOD", 1.26), ("Li+", 1.01)]:
        ions = [replace(a, name=name, residue=name, radius=radius) for a in IONS]
        assert_reads(run_once, records(ions, numbers=PDB_COLUMNS), ions)


@pytest.mark.parametrize(
    ("atoms", "b_factor", "numbers"),
    [
        (A, 21.5, "{:7.3f}{:8.3f}"),
        (A, 0.85, " {} {}"),
        (A, 2.0, PDB_COLUMNS),
        (A[1::4], 14.0, " {:.1f} {:.1f}"),
        (IONS, 0.0, PDB_COLUMNS),
        (IONS, 35.0, PDB_COLUMNS),
    ],
)
def test_occupancies_are_not_taken_for_charges(run_once, atoms, b_factor, numbers):
    atoms = moved(atoms, 0, charge=1.0, radius=b_factor)
    text = records(atoms, numbers=numbers)
    assert "this is a PDB file" in coulomb(run_once, text, code=2).error()
    assert_reads(run_once, text, atoms, "--trust-charges")
