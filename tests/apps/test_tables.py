"""A table gives the clean file's result, or a refusal whose option then gives that result."""

import io

import numpy as np
import pytest

# Output j is the sum of column j.
SUMS = "real term(const real *item, long j) { return item[j]; }\n"
PRODUCTS = "real term(const real *item, const real *target) { return item[0] * target[0]; }\n"
ROWS = np.array([[1500.25, -2.5], [30.75, 4.125], [7.5, 60.5], [812.5, 0.25], [9.25, 3.5]])
PLACES = ["Oslo", "Köln", "São Paulo", "Room 12", "Lyon"]


def lines(pattern, rows=ROWS):
    return "".join(pattern.format(*row, n=n, place=PLACES[n]) + "\n" for n, row in enumerate(rows))


def german(text):
    return text.translate(str.maketrans(",.", ".,"))


def savetxt(**options):
    text = io.StringIO()
    np.savetxt(text, ROWS, **options)
    return text.getvalue()


def save(run, content, name="in.csv"):
    (run.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def kernel(run, *options, source=SUMS, items="in.csv", code=0):
    save(run, source, "own.c")
    job = ["kernel", "own.c", "--input", items, "-o", "out.npy", "--devices", "cpu:1", "--quiet"]
    job = run(*job, *options, code=code)
    if code:
        return job.error()
    assert "warning" not in job.stderr
    return np.load(run.folder / "out.npy").tolist()


def kmeans(run, *options, rows="in.csv", code=0):
    job = run("kmeans", rows, "-o", "centres.csv", "--devices", "cpu:1", *options, code=code)
    if code:
        return job.error()
    return np.loadtxt(run.folder / "centres.csv", delimiter=",", ndmin=2)


ORDINARY = {
    "pandas": ",0,1\n" + lines("{n},{},{}"),
    "R": '"","2019","2020"\n' + lines('"{place}",{},{}'),
    "savetxt": savetxt(header="mass speed"),
    "Excel, German": ("Ort;a;b;\n" + german(lines("{place};{:,};{};"))).encode("cp1252"),
    "Excel, Unicode": ("Umfrage\n\nOrt\ta\tb\n" + lines("{place}\t{:,}\t{}")).encode("utf-16"),
    "typed": "place, a, b, remark\n, kg, m/s,\n" + lines("{place}, {}, {}, fine"),
}


@pytest.mark.parametrize("content", ORDINARY.values(), ids=ORDINARY)
@pytest.mark.quick
def test_ordinary_files_need_no_option(run_once, content):
    save(run_once, content)
    assert kernel(run_once, "--outputs", "2") == ROWS.sum(0).tolist()


TOTAL = "{},{}\n".format(*ROWS.sum(0))
DOUBTFUL = {
    "text between": ("a,site,b\n" + lines("{},{place},{}"), "--columns a,b"),
    "percentages first": ("p,a,b\n" + lines("{n}%,{},{}"), "--columns a,b"),
    "an unnamed axis": (",a,b\n" + lines("{n}.5,{},{}"), "--columns a,b"),
    "pandas' names": ("0,1\n" + lines("{},{}"), "--header"),
    "years": ("place,1990,2020\n" + lines("{place},{},{}"), "--header"),
    "a last total": ("place,a,b\n" + lines("{place},{},{}") + "Totaal," + TOTAL, "--skip-rows 7"),
    "a first total": ("place,a,b\n," + TOTAL + lines("{place},{},{}"), "--skip-rows 2"),
}


@pytest.mark.parametrize(("content", "option"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_the_option_in_a_refusal_gives_the_clean_result(run_once, content, option):
    save(run_once, content)
    assert option in kernel(run_once, "--outputs", "2", code=2)
    assert kernel(run_once, "--outputs", "2", *option.split()) == ROWS.sum(0).tolist()


def test_a_comma_alone_on_a_line_has_three_readings(run_once):
    save(run_once, "4,500\n2,125\n8,000\n")
    message = kernel(run_once, "--outputs", "1", code=2)
    for option, mark, total in [
        ("--decimal", ",", 4.5 + 2.125 + 8),
        ("--decimal", ".", 4500 + 2125 + 8000),
        ("--delimiter", ",", 4 + 2 + 8),
    ]:
        assert f"{option} '{mark}'" in message
        assert kernel(run_once, "--outputs", "1", option, mark) == [total]


def test_each_table_has_options_of_its_own(run_once):
    save(run_once, "0\n5\n2\n")
    save(run_once, "0\n3\n9\n", "targets.csv")

    def products(*options, code=0):
        return kernel(run_once, "--targets", "targets.csv", *options, source=PRODUCTS, code=code)

    assert "give --target-header" in products("--header", code=2)
    assert products("--header", "--target-no-header") == [0, 21, 63]
    assert products("--no-header", "--target-header") == [21, 63]
    assert products("--skip-rows", "1-2", "--target-skip-rows", "1") == [6, 18]
    save(run_once, "x,y\n3,1\n,\n9,1\n", "targets.csv")
    assert "--target-skip-rows none" in products("--header", code=2)


def test_integers_are_never_rounded(run_once):
    times = np.array([0, 1, 3]) + 1_600_000_000_000_000_000
    np.save(run_once.folder / "in.npy", times)
    expected = f"row 2, column 1: f64 would round the integer {times[1]}"
    assert expected in kernel(run_once, "--outputs", "1", items="in.npy", code=2)
    assert expected in kmeans(run_once, "-k", "1", rows="in.npy", code=2)
    save(run_once, "people\n83166711\n")
    assert "--precision f64" in kernel(run_once, "--outputs", "1", "--precision", "f32", code=2)
    assert kernel(run_once, "--outputs", "1") == [83166711]


def test_a_structured_array_follows_the_rules_for_columns(run_once):
    fields = [("Größe", ">f8"), ("place", "U9"), ("b", "<f4")]
    records = np.array(list(zip(ROWS[:, 0], PLACES, ROWS[:, 1], strict=True)), fields)
    np.save(run_once.folder / "in.npy", records)
    job = ["--outputs", "2", "--columns", "b,Größe"]
    assert "--columns Größe,b" in kernel(run_once, *job[:2], items="in.npy", code=2)
    assert kernel(run_once, *job, items="in.npy") == ROWS.sum(0)[::-1].tolist()
    assert "--skip-rows is for CSV" in kernel(
        run_once, *job, "--skip-rows=1", items="in.npy", code=2
    )


def test_kmeans_passes_over_labels_and_loses_no_feature(run_once):
    save(run_once, "a,site,b\n" + lines("{},{place},{}"))
    np.testing.assert_allclose(kmeans(run_once, "-k", "1"), [ROWS.mean(0)])
    save(run_once, "a,b,price\n" + lines("{},{},€{n}"))
    assert '"€0"' in kmeans(run_once, "-k", "1", code=2)
    np.testing.assert_allclose(kmeans(run_once, "-k", "1", "--columns", "a,b"), [ROWS.mean(0)])


@pytest.mark.parametrize("names", [["2019", "2020"], ['"x, ""m""\nnew"', "=1+1"]])
def test_centres_carry_any_names_to_a_file_in_another_order(run_once, names):
    save(run_once, ",".join(names) + "\n" + lines("{},{}"))
    kmeans(run_once, "-k", "1", "--header")
    first = (run_once.folder / "centres.csv").rename(run_once.folder / "first.csv")
    assert ",=" not in first.read_text()
    save(run_once, ",".join(names[::-1]) + "\n" + lines("{1},{0}"))
    centres = kmeans(run_once, "--header", "--init", "first.csv", "--iterations", "0")
    np.testing.assert_allclose(centres, [ROWS.mean(0)[::-1]])
