//! The logic of `hetrun exec`: a group of programs that start, fail and restart together.

use serde::{Deserialize, Serialize};

/// A worker's position among some set of workers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Its number, from 0.
    pub rank: usize,
    /// How many there are.
    pub size: usize,
}

/// All of one worker's positions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Positions {
    /// Among all workers.
    pub global: Position,
    /// Among those of its node.
    pub local: Position,
    /// Its node's, among the nodes.
    pub group: Position,
    /// Among the workers of its role.
    pub role: Position,
}

/// The rendezvous. Each node is given as the roles of its workers, and the result is in that order.
pub fn assign_positions(nodes: &[Vec<&str>]) -> Vec<Positions> {
    let mut role_sizes = std::collections::BTreeMap::new();
    let mut all = Vec::new();
    for (node, roles) in nodes.iter().enumerate() {
        for (local, role) in roles.iter().enumerate() {
            let before = role_sizes.entry(*role).or_insert(0);
            all.push(Positions {
                global: Position { rank: all.len(), size: 0 },
                local: Position { rank: local, size: roles.len() },
                group: Position { rank: node, size: nodes.len() },
                role: Position { rank: *before, size: 0 },
            });
            *before += 1;
        }
    }
    let size = all.len();
    for (positions, role) in all.iter_mut().zip(nodes.iter().flatten()) {
        (positions.global.size, positions.role.size) = (size, role_sizes[role]);
    }
    all
}

/// What the group must do next.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// End all workers, and start them as the next attempt.
    Restart,
    /// All have succeeded.
    Succeed,
    /// One has failed, and no restart is left.
    GiveUp,
    /// These workers did not reach the exit barrier in time.
    TimeOut(Vec<usize>),
}

/// The master's view of the group.
#[derive(Debug)]
pub struct Group {
    restarts: u32,
    max_restarts: u32,
    exit_timeout_s: f64,
    has_succeeded: Vec<bool>,
    /// When the first worker of this attempt reached the exit barrier.
    barrier_since_s: Option<f64>,
}

impl Group {
    /// For so many `workers`, which have had so many `restarts` before.
    pub fn new(workers: usize, restarts: u32, max_restarts: u32, exit_timeout_s: f64) -> Self {
        let has_succeeded = vec![false; workers];
        Self { restarts, max_restarts, exit_timeout_s, has_succeeded, barrier_since_s: None }
    }

    /// The restart count, which names the current attempt.
    pub fn restarts(&self) -> u32 {
        self.restarts
    }

    /// A worker of some `attempt` has ended. One failure usually causes more, which come from
    /// an attempt that is over and cost nothing.
    pub fn handle_end(
        &mut self,
        now_s: f64,
        attempt: u32,
        worker: usize,
        is_success: bool,
    ) -> Option<Decision> {
        if attempt != self.restarts {
            return None;
        }
        if is_success {
            self.has_succeeded[worker] = true;
            self.barrier_since_s.get_or_insert(now_s);
            return self.has_succeeded.iter().all(|done| *done).then_some(Decision::Succeed);
        }
        if self.restarts >= self.max_restarts {
            return Some(Decision::GiveUp);
        }
        *self = Self::new(
            self.has_succeeded.len(),
            attempt + 1,
            self.max_restarts,
            self.exit_timeout_s,
        );
        Some(Decision::Restart)
    }

    /// Time has passed.
    pub fn handle_time(&self, now_s: f64) -> Option<Decision> {
        let late = (0..self.has_succeeded.len()).filter(|worker| !self.has_succeeded[*worker]);
        (now_s > self.barrier_since_s? + self.exit_timeout_s)
            .then(|| Decision::TimeOut(late.collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlike_nodes_get_consecutive_ranks() {
        let all = assign_positions(&[vec!["a"], vec!["b", "a", "a"], vec!["b", "b"]]);
        let row = |p: &Positions| [p.global, p.local, p.group, p.role].map(|p| (p.rank, p.size));
        assert_eq!(row(&all[0]), [(0, 6), (0, 1), (0, 3), (0, 3)]);
        assert_eq!(row(&all[3]), [(3, 6), (2, 3), (1, 3), (2, 3)]);
        assert_eq!(row(&all[4]), [(4, 6), (0, 2), (2, 3), (1, 3)]);
    }

    #[test]
    fn failures_of_one_attempt_cost_one_restart_and_void_its_successes() {
        let mut group = Group::new(3, 0, 1, 10.0);
        assert_eq!(group.handle_end(0.0, 0, 2, true), None);
        assert_eq!(group.handle_end(1.0, 0, 0, false), Some(Decision::Restart));
        assert_eq!(group.handle_end(1.0, 0, 1, false), None);
        assert_eq!(group.handle_time(50.0), None);
        assert_eq!(group.handle_end(60.0, 1, 0, true), None);
        assert_eq!(group.handle_time(71.0), Some(Decision::TimeOut(vec![1, 2])));
        assert_eq!(group.handle_end(72.0, 1, 1, false), Some(Decision::GiveUp));
    }
}
