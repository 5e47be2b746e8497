//! What `qstat -f` says of one job, under OpenPBS, PBS Pro and Torque.

use super::allocation::Grant;

pub(super) struct Attributes(String);

/// The seconds in `[[HH:]MM:]SS`.
pub(super) fn seconds(time: &str) -> Option<f64> {
    let add = |sum: f64, part: &str| Some(60.0 * sum + f64::from(part.parse::<u32>().ok()?));
    time.splitn(3, ':').try_fold(0.0, add)
}

impl Attributes {
    pub(super) fn new(text: &str) -> Self {
        // A long value goes on in the next line, after a tab.
        Self(text.replace('\r', "").replace("\n\t", ""))
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(" = "))
    }

    /// The time that a job of at least this age has left. The server learns the time used only
    /// every minute or two.
    pub(super) fn left_s(&self, age_s: f64) -> Option<f64> {
        let used_s = self.get("resources_used.walltime").and_then(seconds).unwrap_or(0.0);
        let by_limit = || Some(seconds(self.get("Resource_List.walltime")?)? - used_s.max(age_s));
        let by_torque = self.get("Walltime.Remaining").and_then(|left| left.parse::<i32>().ok());
        by_torque.map(f64::from).or_else(by_limit)
    }

    /// One for each chunk of an OpenPBS job. `exec_host` names their hosts, and `exec_vnode` their
    /// resources, each perhaps from several parts of its host.
    pub(super) fn grants(&self) -> Option<Vec<Grant>> {
        let resources = self.get("exec_vnode")?;
        let chunks: Vec<&str> = resources.split(")+(").collect();
        let hosts: Vec<&str> = self.get("exec_host")?.split('+').collect();
        let total = |chunk: &str, name| {
            let values = chunk.split([':', '+', ')']).filter_map(|part| part.strip_prefix(name));
            values.filter_map(|value| value.parse::<u32>().ok()).map(|n| n as usize).sum::<usize>()
        };
        let grant = |(host, chunk): (&&str, &&str)| Grant {
            host: host.split('/').next().unwrap_or_default().into(),
            cores: Some(total(chunk, "ncpus=")),
            // Many sites do not count GPUs at all.
            gpus: resources.contains(":ngpus=").then(|| total(chunk, "ngpus=")),
        };
        (hosts.len() == chunks.len()).then(|| hosts.iter().zip(&chunks).map(grant).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_pbs_gives_each_chunk_and_the_time_left() {
        let job = Attributes::new(
            "Job Id: 0.pbs1\n    resources_used.walltime = 00:02:08\n    \
             exec_host = n01/0*4+n02/0*16\n    exec_host2 = n01.site:15002/0*4+n02.site:15002/0*16\n    \
             exec_vnode = (n01:ncpus=4:mem=1048576kb)+(n02[0]:ncpus=8:ngpus=1+n02[1]:ncp\n\tus=8:ngpus=1)\n    \
             Resource_List.walltime = 100:00:00\n",
        );
        let grants = job.grants().unwrap();
        let found: Vec<_> = grants.iter().map(|own| (&*own.host, own.cores, own.gpus)).collect();
        assert_eq!(found, [("n01", Some(4), Some(0)), ("n02", Some(16), Some(2))]);
        assert_eq!([job.left_s(0.0), job.left_s(200.0)], [Some(359_872.0), Some(359_800.0)]);
    }

    #[test]
    fn torque_gives_the_time_left_itself() {
        let job = Attributes::new(
            "Job Id: 7.head\n    exec_host = n01/0-3\n    Resource_List.walltime = 04:00:00\n    \
             Walltime.Remaining = 14266\n",
        );
        assert_eq!(job.left_s(0.0), Some(14266.0));
        assert!(job.grants().is_none());
        assert_eq!(Attributes::new("qstat: Unknown Job Id 7.head").left_s(0.0), None);
    }
}
