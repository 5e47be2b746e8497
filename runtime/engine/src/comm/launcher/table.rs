//! The launchers that hetrun knows: what each tells a rank, and how each is told what to start.

/// A host's name, and the number of ranks to start there.
pub(crate) type Slots<'a> = (&'a str, usize);

/// Most launchers kill a rank a second after SIGTERM, or later.
pub(super) const SIGNAL_PATIENCE_S: f64 = 0.3;

/// One kind of `mpirun`. In each list of variables, the first that is set counts.
pub struct Launcher {
    pub name: &'static str,

    /// Variables that show a process to be one of its ranks.
    pub(super) signs: &'static [&'static str],
    pub(super) rank: &'static [&'static str],
    pub(super) size: &'static [&'static str],
    /// The number of ranks on the rank's node.
    pub(super) local_size: &'static [&'static str],
    /// What to do if its ranks cannot find each other.
    pub(super) remedy: &'static str,
    /// Whether it may hang or die if a rank exits while it is still starting the job.
    pub(super) minds_early_exit: bool,
    /// How long a chunk may go on after a signal, so that its rank can save before it is killed.
    pub(super) signal_patience_s: f64,
    pub(super) binding: Binding,

    /// Whether this is its answer to `--version`.
    pub is_banner: fn(&str) -> bool,
    /// Whether it may exit with 0 after a host has died.
    pub may_hide_loss: bool,
    /// The options that `launch` always gives, ahead of the user's.
    pub options: &'static [&'static str],
    /// The variable and value that allow more ranks than cores, since the master needs none.
    pub(super) oversubscribe: Option<(&'static str, &'static str)>,
    /// The variables that would make it start other ranks than `launch` asks for.
    pub unset: &'static [&'static str],
    /// The options for so many ranks, in a batch job of so many nodes.
    pub count: fn(usize, usize) -> Vec<String>,
    /// The options for ranks on these hosts, with rank 0 on the first.
    pub place: fn(&[Slots<'_>]) -> Vec<String>,
}

/// How a launcher binds ranks to CPUs. Options and settings are known by a part, in lower case.
pub(super) struct Binding {
    /// The options for no binding.
    pub(super) none: &'static [&'static str],
    /// The options that choose a binding.
    pub(super) choices: &'static [&'static str],
    /// The options and settings that name CPUs, and so exclude the others.
    pub(super) lists: &'static [&'static str],
    /// The prefixes of the variables that hold its settings.
    pub(super) variables: &'static [&'static str],
    /// Its parameter files, in the user's home (`~`) or relative to its own program.
    pub(super) files: &'static [&'static str],
    /// The variable that marks a rank as bound. Without one, a rank's binding is never widened.
    pub(super) sign: Option<&'static str>,
    /// Whether the options that name CPUs show in the ranks' variables.
    pub(super) exports_lists: bool,
}

/// A launcher comes before those that may start its daemons, whose variables its ranks inherit.
pub static LAUNCHERS: [&Launcher; 5] = [&OPEN_MPI_5, &OPEN_MPI_4, &HYDRA, &SRUN, &PALS];

pub static OPEN_MPI_4: Launcher = Launcher {
    name: "Open MPI 4",
    signs: &["OMPI_COMM_WORLD_RANK"],
    rank: &["OMPI_COMM_WORLD_RANK"],
    size: &["OMPI_COMM_WORLD_SIZE"],
    local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
    remedy: "start it with that MPI's own mpirun",
    minds_early_exit: true,
    signal_patience_s: SIGNAL_PATIENCE_S,
    binding: Binding {
        none: &["--bind-to", "none"],
        choices: &["-bind-to", "binding_policy", "pe=", "-cpus-per-"],
        lists: &[
            "cpu-set",
            "cpu_set",
            "cpu-list",
            "cpu_list",
            "slot_list",
            "pe-list",
            "rankfile",
            "rank_file",
            "-rf ",
        ],
        variables: &["OMPI_MCA_", "PRTE_MCA_"],
        files: &[
            "~/.openmpi/mca-params.conf",
            "~/.prte/mca-params.conf",
            "../etc/openmpi-mca-params.conf",
            "../etc/prte-mca-params.conf",
            "../../etc/openmpi/openmpi-mca-params.conf",
        ],
        sign: Some("OMPI_MCA_orte_bound_at_launch"),
        exports_lists: true,
    },
    is_banner: |text| text.contains("Open MPI") || text.contains("OpenRTE"),
    may_hide_loss: false,
    options: &[],
    oversubscribe: Some(("OMPI_MCA_rmaps_base_oversubscribe", "1")),
    unset: &[],
    count: |ranks, _| words(["-np", &ranks.to_string()]),
    place: |hosts| words(["-H", &with_counts(hosts), "-np", &total(hosts)]),
};

pub(super) static OPEN_MPI_5: Launcher = Launcher {
    name: "Open MPI 5",
    signs: &["PRTE_LAUNCHED"],
    rank: &["OMPI_COMM_WORLD_RANK", "PMIX_RANK"],
    minds_early_exit: false,
    // It kills its ranks a quarter of a second after SIGTERM, and no setting changes that.
    signal_patience_s: 0.05,
    binding: Binding { sign: Some("PRTE_LAUNCHED"), exports_lists: false, ..OPEN_MPI_4.binding },
    is_banner: |text| {
        let major = || text.split_once("(Open MPI) ")?.1.split('.').next()?.parse::<u32>().ok();
        major() >= Some(5)
    },
    may_hide_loss: true,
    oversubscribe: Some(("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")),
    ..OPEN_MPI_4
};

/// MPICH's `mpiexec`, which Intel MPI and MVAPICH have too.
static HYDRA: Launcher = Launcher {
    name: "Hydra",
    signs: &["MPI_LOCALNRANKS", "PMI_ID"],
    // With `-pmi-port` it gives only `PMI_ID`, and no size.
    rank: &["PMI_ID", "PMI_RANK", "PMIX_RANK"],
    size: &["PMI_SIZE"],
    local_size: &["MPI_LOCALNRANKS"],
    remedy: "start it with that MPI's own mpirun",
    minds_early_exit: true,
    signal_patience_s: SIGNAL_PATIENCE_S,
    binding: Binding {
        // It binds only when asked to. A file of options may hold a list.
        lists: &["user:", "-configfile"],
        variables: &["HYDRA_"],
        sign: Some("HYDRA_USER_PROVIDED_BINDING"),
        ..KEPT
    },
    is_banner: |text| text.contains("HYDRA") || text.contains("Intel(R) MPI"),
    may_hide_loss: false,
    options: &[],
    oversubscribe: None,
    unset: &[],
    count: |ranks, _| words(["-np", &ranks.to_string()]),
    place: |hosts| words(["-hosts", &with_counts(hosts), "-np", &total(hosts)]),
};

pub static SRUN: Launcher = Launcher {
    name: "srun",
    // A batch script has `SLURM_PROCID` too.
    signs: &["SLURM_STEP_NUM_TASKS"],
    rank: &["SLURM_PROCID"],
    size: &["SLURM_STEP_NUM_TASKS"],
    local_size: &[],
    remedy: "give srun --mpi=pmix for Open MPI or --mpi=pmi2 for MPICH, or use that MPI's own mpirun",
    minds_early_exit: false,
    signal_patience_s: SIGNAL_PATIENCE_S,
    binding: Binding { none: &["--cpu-bind=none"], choices: &["-cpu-bind", "-hint"], ..KEPT },
    is_banner: |text| text.lines().any(|line| line.starts_with("slurm")),
    may_hide_loss: false,
    // A step has all that the job has on its nodes, and shares that with probes and with its
    // successor. The master needs no core of its own. One rank's death ends all.
    options: &["--whole", "--overlap", "--overcommit", "--kill-on-bad-exit=1"],
    oversubscribe: None,
    unset: &["SLURM_NTASKS_PER_NODE", "SLURM_HOSTFILE"],
    count: |ranks, _| words(["--ntasks", &ranks.to_string()]),
    place: |hosts| {
        let each = hosts.iter().flat_map(|(name, ranks)| std::iter::repeat_n(*name, *ranks));
        let list = each.collect::<Vec<_>>().join(",");
        words(["--distribution=arbitrary", "--nodelist", &list, "--ntasks", &total(hosts)])
    },
};

/// HPE Cray's `mpiexec`.
static PALS: Launcher = Launcher {
    name: "PALS",
    signs: &["PALS_RANKID"],
    rank: &["PALS_RANKID"],
    // With PMIx it gives none.
    size: &["PMI_SIZE"],
    local_size: &["PALS_LOCAL_SIZE"],
    remedy: "build it with the site's MPI, or give mpiexec the --pmi that this MPI needs",
    minds_early_exit: false,
    signal_patience_s: SIGNAL_PATIENCE_S,
    binding: Binding {
        none: &["--cpu-bind", "none"],
        choices: &["-cpu-bind"],
        lists: &["list:", "mask:"],
        variables: &["PALS_CPU_BIND"],
        ..KEPT
    },
    is_banner: |text| {
        let is_own =
            |line: &str| line.starts_with("mpiexec version") || line.starts_with("mpirun version");
        text.lines().any(is_own)
    },
    may_hide_loss: false,
    // A copy of the program would not find the libraries that lie beside it.
    options: &["--no-transfer"],
    oversubscribe: None,
    unset: &[],
    // Without `--ppn`, it starts no more ranks than the node file has lines.
    count: |ranks, nodes| {
        words(["-n", &ranks.to_string(), "--ppn", &ranks.div_ceil(nodes).to_string()])
    },
    // It has one count for all hosts. The smallest is within every host's grant, and loses
    // nothing: a rank runs several devices where it must, and so does the master's.
    place: |hosts| {
        let each = hosts.iter().map(|(_, ranks)| *ranks).min().unwrap_or(1);
        let list = hosts.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(",");
        let ranks = (each * hosts.len()).to_string();
        words(["--hosts", &list, "--ppn", &each.to_string(), "-n", &ranks])
    },
};

/// The ranks of any other launcher: Flux, MVAPICH's `mpirun_rsh`, `jsrun`, HPE's MPT, POE, `aprun`,
/// and whatever else speaks PMI. `launch` cannot drive it.
pub(super) static UNKNOWN: Launcher = Launcher {
    name: "a launcher that hetrun does not know",
    signs: &UNKNOWN_RANKS,
    rank: &UNKNOWN_RANKS,
    size: &["FLUX_JOB_SIZE", "MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE", "MP_PROCS", "PMI_SIZE"],
    local_size: &[],
    binding: KEPT,
    is_banner: |_| false,
    ..HYDRA
};

const UNKNOWN_RANKS: [&str; 8] = [
    "FLUX_TASK_RANK",
    "MV2_COMM_WORLD_RANK",
    "JSM_NAMESPACE_RANK",
    "MPT_MPI_RANK",
    "MP_CHILD",
    "ALPS_APP_PE",
    "PMI_RANK",
    "PMIX_RANK",
];

/// Those of them that `srun` never sets, so that they show another launcher inside its step.
pub(super) const INSIDE_SRUN: &[&str] = UNKNOWN_RANKS.split_at(2).0;

/// A binding that is always kept.
const KEPT: Binding = Binding {
    none: &[],
    choices: &[],
    lists: &[],
    variables: &[],
    files: &[],
    sign: None,
    exports_lists: false,
};

impl PartialEq for Launcher {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(String::from).into()
}

fn with_counts(hosts: &[Slots<'_>]) -> String {
    hosts.iter().map(|(name, ranks)| format!("{name}:{ranks}")).collect::<Vec<_>>().join(",")
}

fn total(hosts: &[Slots<'_>]) -> String {
    hosts.iter().map(|(_, ranks)| ranks).sum::<usize>().to_string()
}
