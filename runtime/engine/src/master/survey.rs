//! Has every rank look at its node, and collects the answers.

use hetrun_device::DriverScope;

use crate::cluster::batch::environment::batch_job_id;
use crate::cluster::batch::grants::Grants;
use crate::cluster::hello::Hello;
use crate::cluster::placement::{Host, join_surveys};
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
    let surveys =
        comm.gather(|up| if let Up::Survey(survey) = up { Some(survey) } else { None })?;
    let mut hosts = join_surveys(hellos, View::of_children(hellos), surveys);
    if batch_job_id().is_some() {
        let grants = comm.keep_alive_during(Grants::find, |_| Ok(()))?;
        hosts.iter_mut().for_each(|host| grants.confine(&mut host.node));
    }
    Ok(hosts)
}
