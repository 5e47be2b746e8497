//! Has every rank look at its node, and collects the answers.

use std::collections::HashMap;

use hetrun_device::{DeviceEntry, DeviceRequest, DriverScope};

use crate::cluster::batch::environment::batch_job_id;
use crate::cluster::batch::grants::Grants;
use crate::cluster::hello::{Hello, Search};
use crate::cluster::placement::{Host, join_surveys, join_surveys_of};
use crate::cluster::survey::Survey;
use crate::cluster::views::{self, View};
use crate::os::halt::Halt;
use crate::protocol::{Comm, Down, Up};
use crate::rank::steps;

/// Has every rank look at its node, and does so itself.
pub fn start_survey(
    comm: &mut Comm,
    hellos: &[Hello],
    scope: Option<DriverScope>,
) -> Result<(), Halt> {
    order_searches(comm, hellos, scope, true)
}

/// The same for a user's programs, which need no compiler of hetrun's.
pub fn start_survey_for_programs(
    comm: &mut Comm,
    hellos: &[Hello],
    scope: Option<DriverScope>,
) -> Result<(), Halt> {
    order_searches(comm, hellos, scope, false)
}

fn order_searches(
    comm: &mut Comm,
    hellos: &[Hello],
    scope: Option<DriverScope>,
    needs_compiler: bool,
) -> Result<(), Halt> {
    let searches = views::searches(&View::of_children(hellos), scope, needs_compiler);
    for (rank, search) in searches.into_iter().enumerate() {
        comm.send_down(rank, Down::Survey(search));
    }
    steps::answer_survey(comm)
}

/// Waits for the surveys.
pub fn collect_hosts(comm: &mut Comm, hellos: &[Hello]) -> Result<Vec<Host>, Halt> {
    let surveys = comm.gather(|up| match up {
        Up::Survey(survey) if !survey.awaits_gpus => Some(survey),
        _ => None,
    })?;
    let hosts = join_surveys(hellos, View::of_children(hellos), surveys);
    Ok(confine(hosts, find_grants(comm)?.as_ref()))
}

/// None outside a batch job.
fn find_grants(comm: &mut Comm) -> Result<Option<Grants>, Halt> {
    batch_job_id().map(|_| comm.keep_alive_during(Grants::find, |_| Ok(()))).transpose()
}

fn confine(mut hosts: Vec<Host>, grants: Option<&Grants>) -> Vec<Host> {
    grants.inspect(|grants| hosts.iter_mut().for_each(|host| grants.confine(&mut host.node)));
    hosts
}

/// The surveys of an app's job, as they come. A rank whose drivers are slow sends two.
pub(super) struct Surveys {
    hellos: Vec<Hello>,
    views: Vec<View>,
    searches: Vec<Option<Search>>,
    /// For the first rank with each view, the rank that looks for that view's GPUs.
    searchers: HashMap<usize, usize>,
    latest: Vec<Option<Survey>>,
    grants: Option<Grants>,
}

impl Surveys {
    /// The child that looks for GPUs can become a worker of its own rank only. So the search goes to
    /// a rank that will get a GPU: the devices are dealt in order, and rank 0 is passed over.
    pub(super) fn new(hellos: &[Hello], request: &DeviceRequest) -> Self {
        let views = View::of_children(hellos);
        let mut searches = views::searches(&views, request.scope(), true);
        let is_cpu_first = match request {
            DeviceRequest::Auto => true,
            DeviceRequest::Gpu => false,
            DeviceRequest::List(entries) => matches!(entries.first(), Some(DeviceEntry::Cpu(_))),
        };
        let mut ranks_by_view: HashMap<&View, Vec<usize>> = HashMap::new();
        for (rank, view) in views.iter().enumerate() {
            ranks_by_view.entry(view).or_default().push(rank);
        }
        let mut searchers = HashMap::new();
        for ranks in ranks_by_view.values() {
            let mut runners = ranks.iter().copied().filter(|rank| *rank > 0);
            let searcher = if is_cpu_first { runners.next_back() } else { runners.next() };
            searches.swap(ranks[0], searcher.unwrap_or(0));
            searchers.insert(ranks[0], searcher.unwrap_or(0));
        }
        let latest = vec![None; hellos.len()];
        Self { hellos: hellos.into(), views, searches, searchers, latest, grants: None }
    }

    /// Has every rank look at its node.
    pub(super) fn order(&self, comm: &mut Comm) {
        for (rank, search) in self.searches.iter().enumerate() {
            comm.send_down(rank, Down::Survey(search.clone()));
        }
    }

    pub(super) fn find_grants(&mut self, comm: &mut Comm) -> Result<(), Halt> {
        find_grants(comm).map(|grants| self.grants = grants)
    }

    /// Tells whether that has completed the rank's survey.
    pub(super) fn note(&mut self, rank: usize, survey: Survey) -> bool {
        if self.is_complete(rank) {
            return false;
        }
        self.latest[rank] = Some(survey);
        self.is_complete(rank)
    }

    /// The same once all have come. Returns the rank's host, if that has now listed all its GPUs.
    pub(super) fn note_late(&mut self, rank: usize, survey: Survey) -> Option<Host> {
        let is_news = self.note(rank, survey);
        let is_neighbour = |other: &usize| self.hellos[*other].host == self.hellos[rank].host;
        let ranks = (0..self.hellos.len()).filter(is_neighbour);
        is_news.then(|| self.hosts_of(ranks).remove(0)).filter(|host| !host.awaits_gpus)
    }

    fn is_complete(&self, rank: usize) -> bool {
        self.latest[rank].as_ref().is_some_and(|survey| !survey.awaits_gpus)
    }

    pub(super) fn have_all_come(&self) -> bool {
        self.latest.iter().all(Option::is_some)
    }

    pub(super) fn are_complete(&self) -> bool {
        (0..self.latest.len()).all(|rank| self.is_complete(rank))
    }

    /// All surveys must have come.
    pub(super) fn hosts(&self) -> Vec<Host> {
        self.hosts_of(0..self.latest.len())
    }

    fn hosts_of(&self, ranks: impl Iterator<Item = usize>) -> Vec<Host> {
        let survey = |rank: usize| self.latest[rank].as_ref().expect("all surveys have come");
        // A node's GPUs are numbered by the first rank that sees each, whichever rank has looked.
        let entry = |rank: usize| {
            let found = self.searchers.get(&rank).map(|searcher| survey(*searcher));
            let inventory = found.map(|found| found.inventory.clone()).unwrap_or_default();
            (rank, (self.views[rank].clone(), Survey { inventory, ..survey(rank).clone() }))
        };
        confine(join_surveys_of(&self.hellos, ranks.map(entry)), self.grants.as_ref())
    }
}
