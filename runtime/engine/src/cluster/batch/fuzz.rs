//! Damaged host files, and damaged answers of a batch system. The names are only parsed.

use hetrun_fuzz::{Kind, fuzz};

use super::allocation::GpuFile;
use super::qstat::Attributes;
use super::slurm;
use crate::cluster::host_file::{self, ListedHost};

fn fuzz_text(words: &'static [&str], samples: &[&str], read: fn(&str) -> bool) {
    let samples = samples.iter().copied().map(Vec::from).collect();
    fuzz(Kind::Text(words), samples, 10_000, move |file| read(&String::from_utf8_lossy(file)));
}

#[test]
fn fuzzed_host_files_give_only_names_that_a_shell_leaves_alone() {
    let words = &[":", "=", "#", "slots=", ";", "$(", "@", ".site", "n1\n", "`"];
    let samples = ["# nodes\r\nn1\r\nn2:3\n\n10.0.0.7 slots=2 max_slots=8 # new\nN1.site.org\n"];
    fuzz_text(words, &samples, |text| {
        let hosts = host_file::parse(text);
        for ListedHost { name, slots } in hosts.iter().flatten() {
            assert!(
                name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte))
            );
            assert!(!name.starts_with('-') && (1..=4096).contains(slots));
        }
        hosts.is_ok()
    });
}

#[test]
fn fuzzed_gpu_files_give_only_numbers() {
    fuzz_text(&["-gpu", "n2", "+"], &["n2.site-gpu3\r\nn1-gpu0\nn2-gpu1\n"], |text| {
        let list = GpuFile::parse(text).list("n2");
        assert!(
            list.iter().flat_map(|list| list.bytes()).all(|byte| b"0123456789,".contains(&byte))
        );
        list.is_some()
    });
}

#[test]
fn fuzzed_lists_of_slurm_stay_small() {
    let samples = ["gpu[09-10,7],login,r[1-2]n[1-2]b", "72(x2),36", "4-04:00:01"];
    fuzz_text(&["]", "[1-3]", "(x", ")", ":"], &samples, |text| {
        let (names, counts) = (slurm::node_names(text), slurm::counts(text));
        assert!(names.iter().flatten().map(String::len).sum::<usize>() <= 32 << 20);
        assert!(counts.is_none_or(|counts| counts.len() <= 1 << 16));
        assert!(slurm::seconds(text).is_none_or(f64::is_finite));
        names.is_some()
    });
}

#[test]
fn a_short_list_cannot_stand_for_gigabytes_of_names() {
    let long = "n".repeat(1000);
    for list in
        [format!("{long}[1-9999]"), format!("n[1-9999]{long}"), format!("n[{:0>1000}-9999]", 1)]
    {
        assert!(slurm::node_names(&list).is_none());
    }
}

#[test]
fn fuzzed_answers_of_qstat_give_finite_times() {
    let samples = ["Job Id: 0.pbs1\n    resources_used.walltime = 00:02:08\n    \
        exec_host = n01/0*4+n02/0*16\n    \
        exec_vnode = (n01:ncpus=4)+(n02[0]:ncpus=8:ngpus=1+n02[1]:ncp\n\tus=8:ngpus=1)\n    \
        Resource_List.walltime = 100:00:00\n    Walltime.Remaining = 14266\n    \
        Submit_arguments = -V -A geo 17 -lmem=1gb job.pbs\n"];
    fuzz_text(&[")+(", "+", ":", "\n\t", " = "], &samples, |text| {
        let job = Attributes::new(text);
        assert!(job.left_s(1.0).is_none_or(f64::is_finite));
        assert!(job.without_suspensions_s(1e4).is_finite());
        assert!(job.submit_options().iter().all(|words| words[0].starts_with('-')));
        job.memory_bytes(1);
        job.grants().is_some()
    });
}
