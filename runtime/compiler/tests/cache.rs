//! The compiler in a program that ignores `SIGCHLD`, with an empty cache. Both belong to the whole
//! process, so this file has one test.

use hetrun_compiler::{Request, Rows, check};

/// Checks `text` with so many items, and as many targets if it takes them.
fn check_with(text: &str, count: usize) -> Result<Vec<String>, String> {
    let rows = Rows { name: "the rows".into(), count, columns: 2 };
    let has_targets = text.contains("target");
    let request = Request {
        name: "the source".into(),
        text: text.into(),
        parameters: vec!["N=2".parse().unwrap()],
        outputs: (!has_targets).then_some(4000),
        targets: has_targets.then(|| rows.clone()),
        items: rows,
        ..Request::default()
    };
    let values = vec![0; 16 * count];
    let checked = check(&request, &values, &values).map_err(|error| error.to_string())?;
    Ok(checked.warnings)
}

#[test]
fn code_is_compiled_once_for_any_number_of_rows_without_exit_statuses() {
    let cache = tempfile::tempdir().unwrap();
    // SAFETY: no other thread of this process reads the environment, or waits for a child.
    unsafe {
        std::env::set_var("HETRUN_CACHE", cache.path().join("cache"));
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
    }
    let entries = || cache.path().join("cache").read_dir().unwrap().count();
    let term = "real term(const real *item, const real *target) {
        real sum = 0;
        for (int k = 0; k < N; k++) sum += item[k] * target[k];
        return sum;
    }";
    let scatter = "void scatter(const real *item, Sums sums) { add(sums, item[0], N); }";
    for text in [term, scatter] {
        assert_eq!(check_with(text, 100), Ok(Vec::new()));
        let before = entries();
        for count in [3, 101, 600_000] {
            assert_eq!(check_with(text, count), Ok(Vec::new()));
        }
        assert_eq!(entries(), before);
    }
    for count in [100, 101] {
        let before = entries();
        check_with(&term.replace("return sum", "return sum / OUTPUTS"), count).unwrap();
        assert!(entries() > before, "a source that names OUTPUTS depends on the targets' number");
    }

    let refusal = |text: String| check_with(&text, 100).unwrap_err();
    assert!(refusal(term.replace("= 0;\n", "= Z;\n")).starts_with("the source:2: "));
    assert!(refusal(term.replace("k < N", "k <= N")).contains("term reads [2] of"));
}
