//! The rank, size and job that a launcher has put in the environment.

use std::cell::OnceCell;
use std::path::PathBuf;

use crate::sys::process::{self, Ancestor};
use crate::{Error, Result};

/// Which of a launcher's ranks are to join.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// All of them. A job that spans several machines is refused.
    WholeJob,
    /// Those on this machine.
    Machine,
}

/// This process's rank and job, counting only the ranks on this machine.
#[derive(Default)]
pub struct Launch {
    pub rank: usize,
    pub size: usize,
    /// Equal on the job's ranks, and on no others.
    pub job: String,
    launcher: Option<&'static Launcher>,
    /// A memfd in which `shmcoll run` sets byte `n` once rank `n` has exited, even with status 0.
    exit_log: Option<PathBuf>,
    ancestor_rank_pid: OnceCell<Option<u32>>,
}

/// The names of the variables that a launcher sets. It is *complete* if both local ones are set.
#[derive(PartialEq)]
struct Launcher {
    local: Names,
    world: Names,
    /// The variables that identify the job. If none is set, the launcher's process identifies it.
    job: &'static [&'static str],
}

#[derive(PartialEq)]
struct Names {
    rank: &'static str,
    size: &'static str,
}

const TORCHRUN_ID: &str = "TORCHELASTIC_RUN_ID";
const SRUN_SIZES: &str = "SLURM_STEP_TASKS_PER_NODE";

const SHMCOLL_RUN: Launcher = Launcher {
    local: Names { rank: "SHMCOLL_RANK", size: "SHMCOLL_SIZE" },
    world: Names { rank: "SHMCOLL_RANK", size: "SHMCOLL_SIZE" },
    job: &["SHMCOLL_JOB"],
};
const TORCHRUN: Launcher = Launcher {
    local: Names { rank: "LOCAL_RANK", size: "LOCAL_WORLD_SIZE" },
    world: Names { rank: "RANK", size: "WORLD_SIZE" },
    job: &["MASTER_ADDR", "MASTER_PORT", "GROUP_RANK", TORCHRUN_ID, "TORCHELASTIC_RESTART_COUNT"],
};
const OPEN_MPI: Launcher = Launcher {
    local: Names { rank: "OMPI_COMM_WORLD_LOCAL_RANK", size: "OMPI_COMM_WORLD_LOCAL_SIZE" },
    world: Names { rank: "OMPI_COMM_WORLD_RANK", size: "OMPI_COMM_WORLD_SIZE" },
    job: &["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "OMPI_MCA_ess_base_jobid"],
};
const HYDRA: Launcher = Launcher {
    local: Names { rank: "MPI_LOCALRANKID", size: "MPI_LOCALNRANKS" },
    world: Names { rank: "PMI_RANK", size: "PMI_SIZE" },
    job: &[],
};
const SRUN: Launcher = Launcher {
    local: Names { rank: "SLURM_LOCALID", size: SRUN_SIZES },
    world: Names { rank: "SLURM_PROCID", size: SRUN_SIZES },
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NODEID"],
};

/// In order of precedence, for when the process tree does not show which launcher is innermost.
const LAUNCHERS: [&Launcher; 5] = [&SHMCOLL_RUN, &TORCHRUN, &OPEN_MPI, &HYDRA, &SRUN];

const EXPLICIT_JOIN_ADVICE: &str = "or join by name with an explicit rank and size";

/// The process that set a launcher's variables.
struct Origin {
    /// 0 for the parent.
    generation: usize,
    identity: String,
}

pub fn detect(scope: Scope) -> Result<Launch> {
    let environment = Environment { get_variable: &read_variable, find_origin: &find_origin };
    let mut launch = environment.choose_launch(scope)?;
    launch.job.extend(launch.job.contains(TORCHRUN_ID).then(identify_torchrun_process).flatten());
    launch.exit_log = launch.job.strip_prefix("SHMCOLL_JOB=").and_then(find_exit_log);
    Ok(launch)
}

/// The memfd is named after its `job`, which distinguishes it from one inherited from an enclosing job.
fn find_exit_log(job: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os("SHMCOLL_EXITS")?);
    (*path.read_link().ok()?.as_os_str() == *format!("/memfd:{job} (deleted)")).then_some(path)
}

impl Launch {
    /// The pid of an ancestor below the launcher that holds a segment, and so is the actual rank.
    pub fn find_ancestor_rank(&self) -> Option<u32> {
        *self.ancestor_rank_pid.get_or_init(|| {
            let generation = find_origin(self.launcher?).generation;
            Some(process::iter_ancestors().take(generation).find(Ancestor::holds_segment)?.pid)
        })
    }

    /// The first of `ranks` that the launcher reports to have exited.
    pub fn find_first_exited(&self, ranks: impl FnOnce() -> Vec<usize>) -> Option<usize> {
        let exited = std::fs::read(self.exit_log.as_ref()?).ok().filter(|exited| !exited.is_empty())?;
        ranks().into_iter().find(|&rank| exited.get(rank) == Some(&1))
    }
}

impl Launcher {
    fn get_rank_and_size_names(&self) -> [&'static str; 4] {
        [self.local.rank, self.local.size, self.world.rank, self.world.size]
    }
}

fn read_variable(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

/// Wrapper scripts have the variables too, so the launcher is the nearest ancestor that does not.
fn find_origin(launcher: &Launcher) -> Origin {
    let local_names = [launcher.local.rank, launcher.local.size];
    let names = if local_names.iter().all(|name| read_variable(name).is_some()) {
        [&local_names, launcher.job].concat()
    } else {
        launcher.get_rank_and_size_names().into()
    };
    let is_launcher = |ancestor: &Ancestor| {
        let get_variable = |name| ancestor.get_variable(name).filter(|value| !value.is_empty());
        // The variables of nested Hydra launchers can be equal, so their process name counts too.
        *launcher == HYDRA && ancestor.name == "hydra_pmi_proxy"
            || names.iter().any(|&name| get_variable(name) != read_variable(name).as_deref())
    };
    let found = process::iter_ancestors().enumerate().find(|(_, ancestor)| is_launcher(ancestor));
    let Some((generation, Ancestor { pid, start_time, .. })) = found else {
        return Origin { generation: usize::MAX, identity: std::os::unix::process::parent_id().to_string() };
    };
    Origin { generation, identity: format!("{pid}@{start_time}") }
}

/// Two torchruns with default settings set the same variables, so only their processes differ.
fn identify_torchrun_process() -> Option<String> {
    let run = std::env::var(TORCHRUN_ID).ok()?;
    // Process 1 may be the init process of a sandbox that contains only this rank.
    let agent = process::iter_ancestors().find(|ancestor| ancestor.get_variable(TORCHRUN_ID) != Some(&run));
    agent.filter(|agent| agent.pid != 1).map(|agent| format!("\0{}@{}", agent.pid, agent.start_time))
}

/// This process's variables and ancestors, which unit tests replace.
struct Environment<'a> {
    get_variable: &'a dyn Fn(&str) -> Option<String>,
    find_origin: &'a dyn Fn(&Launcher) -> Origin,
}

impl Environment<'_> {
    fn choose_launch(&self, scope: Scope) -> Result<Launch> {
        let is_complete = |launcher: &&Launcher| self.list_missing_variables(launcher).is_empty();
        let (complete, mut incomplete): (Vec<_>, Vec<_>) = LAUNCHERS.into_iter().partition(is_complete);
        // A Slurm batch script has some of the variables, but is no job step.
        incomplete.retain(|launcher| **launcher != SRUN);
        let get_generation = |launcher: &Launcher| (self.find_origin)(launcher).generation;
        let innermost = match complete[..] {
            [only] => Some(only),
            _ => complete.iter().copied().min_by_key(|launcher| get_generation(launcher)),
        };
        let Some(launcher) = innermost else {
            incomplete.into_iter().try_for_each(|launcher| self.check_single_process(launcher))?;
            return Ok(Launch { size: 1, ..Launch::default() });
        };
        let size = self.get_local_size(launcher)?;
        let rank = self.get_local_rank(launcher, size)?;
        // A script that copies only a launcher's local variables does not change the size of its job.
        let describes_job =
            |other: &&Launcher| self.is_set(other.world.size) && self.get_local_size(other) == Ok(size);
        let world_launcher = [launcher].into_iter().chain(complete).find(describes_job);
        let world_size = world_launcher.map_or(Ok(size), |launcher| self.get_world_size(launcher))?;
        let world_rank = self.get_number(world_launcher.unwrap_or(launcher).world.rank).ok();
        let world_rank = world_rank.or((world_size == size).then_some(rank));
        for other in incomplete {
            let differs = |name, expected| self.get_number(name).is_ok_and(|value| value != expected);
            // Scripts set the local rank to 0 where each rank sees one GPU, so the world rank takes precedence.
            let rank_differs = match world_rank.filter(|_| self.is_set(other.world.rank)) {
                Some(world_rank) => differs(other.world.rank, world_rank),
                None => differs(other.local.rank, rank),
            };
            if (rank_differs || differs(other.world.size, world_size) || differs(other.local.size, size))
                && get_generation(other) <= get_generation(launcher)
            {
                let [ignored, used] = [other, launcher].map(|launcher| self.format_variables(launcher));
                let Names { rank, size } = other.local;
                return Err(Error::invalid(format!(
                    "the launcher variables {ignored} contradict {used}: set both {rank} and {size}, unset the \
                     former, {EXPLICIT_JOIN_ADVICE}"
                )));
            }
        }
        let is_size_unknown = *launcher == HYDRA && world_launcher.is_none() && self.is_set("PMI_PORT");
        if scope == Scope::WholeJob && (world_size != size || is_size_unknown) {
            let reason = match is_size_unknown {
                true => "PMI_PORT is set instead of PMI_SIZE, so the job may span several machines".into(),
                false => format!("the job has {world_size} ranks, but this machine has {size}"),
            };
            let variables = self.format_variables(world_launcher.unwrap_or(launcher));
            return Err(Error::invalid(format!(
                "{reason} ({variables}): shmcoll joins the ranks of one machine, so call from_env_local (in C, \
                 shmcoll_join_env_local) to get only those"
            )));
        }
        let mut job: Vec<_> = launcher.job.iter().filter_map(|name| self.format_variable(name)).collect();
        if job.is_empty() {
            job.push((self.find_origin)(launcher).identity);
        }
        Ok(Launch { rank, size, job: job.join("\0"), launcher: Some(launcher), ..Launch::default() })
    }

    /// Fails if the variables of an incomplete `launcher` show that this process may have peers.
    fn check_single_process(&self, launcher: &Launcher) -> Result<()> {
        let may_have_peers = match self.get_number(launcher.world.size) {
            Ok(1) if self.get_number(launcher.local.size).unwrap_or(1) == 1 => false,
            Ok(2..) if self.is_set(launcher.world.rank) => true,
            _ => self.is_set(launcher.local.rank) || self.is_set(launcher.local.size),
        };
        if !may_have_peers {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{} must be set to tell which ranks are on this machine, but there is only {}: set the missing \
             variables, {EXPLICIT_JOIN_ADVICE}",
            self.list_missing_variables(launcher).join(" and "),
            self.format_variables(launcher)
        )))
    }

    fn list_missing_variables(&self, launcher: &Launcher) -> Vec<&'static str> {
        [launcher.local.rank, launcher.local.size].into_iter().filter(|name| !self.is_set(name)).collect()
    }

    fn get_local_rank(&self, launcher: &Launcher, local_size: usize) -> Result<usize> {
        let local_rank = self.get_number(launcher.local.rank)?;
        // `torchrun --virtual-local-rank` sets LOCAL_RANK to 0 everywhere. A machine's RANKs are consecutive.
        if *launcher == TORCHRUN && self.is_set(TORCHRUN_ID) && self.is_set(launcher.world.rank) {
            return Ok(self.get_number(launcher.world.rank)?.checked_rem(local_size).unwrap_or(local_rank));
        }
        Ok(local_rank)
    }

    fn get_local_size(&self, launcher: &Launcher) -> Result<usize> {
        if *launcher != SRUN {
            return self.get_number(launcher.local.size);
        }
        let node = self.get_number("SLURM_NODEID")?;
        let (runs, list) = (self.get_task_runs()?, self.get_text(SRUN_SIZES)?);
        let mut task_counts = runs.into_iter().flat_map(|(tasks, nodes)| std::iter::repeat_n(tasks, nodes));
        task_counts.nth(node).ok_or_else(|| Error::invalid(format!("{SRUN_SIZES}={list} has no node {node}")))
    }

    fn get_world_size(&self, launcher: &Launcher) -> Result<usize> {
        if *launcher != SRUN {
            return self.get_number(launcher.world.size);
        }
        let totals = self.get_task_runs()?.into_iter().map(|(tasks, nodes)| tasks.saturating_mul(nodes));
        Ok(totals.fold(0, usize::saturating_add))
    }

    /// Parses Slurm's list, such as `2(x3),1`, into pairs of tasks per node and node count.
    fn get_task_runs(&self) -> Result<Vec<(usize, usize)>> {
        let list = self.get_text(SRUN_SIZES)?;
        let parse_run = |run: &str| {
            let (tasks, nodes) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
            Some((tasks.parse().ok()?, nodes.parse().ok()?))
        };
        let runs: Option<_> = list.split(',').map(str::trim).map(parse_run).collect();
        runs.ok_or(Error::invalid(format!("{SRUN_SIZES} must be a list such as 2(x3),1, not {list:?}")))
    }

    fn is_set(&self, name: &str) -> bool {
        (self.get_variable)(name).is_some()
    }

    fn get_text(&self, name: &str) -> Result<String> {
        let message = format!("{name} is not set, though other variables of its launcher are");
        (self.get_variable)(name).ok_or_else(|| Error::invalid(message))
    }

    fn get_number(&self, name: &str) -> Result<usize> {
        let text = self.get_text(name)?;
        let make_error = |_| Error::invalid(format!("{name} must be a whole number, not {text:?}"));
        text.trim().parse().map_err(make_error)
    }

    fn format_variable(&self, name: &str) -> Option<String> {
        Some(format!("{name}={}", (self.get_variable)(name)?))
    }

    /// The rank and size variables of `launcher` that are set, with their values.
    fn format_variables(&self, launcher: &Launcher) -> String {
        let names = std::collections::BTreeSet::from(launcher.get_rank_and_size_names());
        names.into_iter().filter_map(|name| self.format_variable(name)).collect::<Vec<_>>().join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rank, size and job for `variables`, where the parent process is the launcher `nearest`.
    fn parse_launch(variables: &str, nearest: &Launcher) -> Result<(usize, usize, String)> {
        let environment = Environment {
            get_variable: &|name| {
                variables
                    .split(' ')
                    .find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.into()))
            },
            find_origin: &|launcher| Origin {
                generation: (launcher != nearest).into(),
                identity: "process".into(),
            },
        };
        environment.choose_launch(Scope::Machine).map(|launch| (launch.rank, launch.size, launch.job))
    }

    #[test]
    fn the_innermost_launcher_takes_precedence() {
        let both = "SHMCOLL_RANK=1 SHMCOLL_SIZE=2 SHMCOLL_JOB=a MPI_LOCALRANKID=3 MPI_LOCALNRANKS=4";
        assert_eq!(parse_launch(both, &SHMCOLL_RUN), Ok((1, 2, "SHMCOLL_JOB=a".into())));
        assert_eq!(parse_launch(both, &HYDRA), Ok((3, 4, "process".into())));
    }

    #[test]
    fn srun_counts_local_tasks_and_a_batch_script_has_one_rank() {
        let get_size = |node| {
            let variables = format!("SLURM_LOCALID=0 {SRUN_SIZES}=2(x3),5 SLURM_NODEID={node}");
            parse_launch(&variables, &SRUN).ok().map(|(_, size, _)| size)
        };
        assert_eq!([0, 2, 3, 4].map(get_size), [Some(2), Some(2), Some(5), None]);
        assert_eq!(parse_launch("SLURM_LOCALID=0 SLURM_NODEID=0", &SRUN).unwrap().1, 1);
    }

    #[test]
    fn the_error_names_a_missing_or_invalid_variable() {
        for variables in ["LOCAL_RANK=1", "LOCAL_RANK=1 LOCAL_WORLD_SIZE=two"] {
            assert!(
                parse_launch(variables, &TORCHRUN).unwrap_err().to_string().starts_with("LOCAL_WORLD_SIZE")
            );
        }
    }
}
