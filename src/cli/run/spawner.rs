//! Starting the ranks, each with its environment, CPUs and output streams.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::SystemTime;

use nix::unistd::Pid;

use super::arguments::Arguments;
use super::job::Job;
use super::output::{Output, to_relay_error};
use crate::Result;
use crate::cli::placement::{Cores, pin_to_cpus};
use crate::sys::standard_streams::DescriptorLimit;
use crate::sys::{children, memfd, topology};

pub struct Spawner<'a> {
    command: &'a [OsString],
    pub size: usize,
    job_name: String,
    exit_log_path: String,
    cpu_shares: Option<Vec<Vec<usize>>>,
    supervisor_cpus: Vec<usize>,
    pub descriptor_limit: DescriptorLimit,
}

impl<'a> Spawner<'a> {
    /// The spawner, and its job with no rank started.
    pub fn new(arguments: &'a Arguments, launcher_pid: Pid) -> io::Result<(Self, Job)> {
        let cores = Cores::allowed();
        let size = arguments.ranks.unwrap_or(cores.count().min(crate::MAX_RANKS));
        // The pid alone repeats between PID namespaces.
        let timestamp = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let job_name = format!("run-{launcher_pid}-{timestamp:x}");
        let exit_log = memfd::create_empty(&job_name)?;
        let spawner = Self {
            command: &arguments.command,
            size,
            job_name,
            exit_log_path: format!("/proc/{}/fd/{}", Pid::this(), exit_log.as_raw_fd()),
            cpu_shares: if arguments.no_pin { None } else { cores.partition_equally(size) },
            supervisor_cpus: topology::get_affinity(),
            descriptor_limit: DescriptorLimit::raise()?,
        };
        Ok((spawner, Job::new(size, exit_log)))
    }

    /// Starts `rank`, or aborts `job` if the program cannot be executed.
    pub fn spawn_rank(&self, rank: usize, job: &mut Job, output: &mut Output) -> Result<()> {
        let mut command = Command::new(&self.command[0]);
        command
            .args(&self.command[1..])
            .env("SHMCOLL_JOB", &self.job_name)
            .env("SHMCOLL_EXITS", &self.exit_log_path)
            .env("SHMCOLL_RANK", rank.to_string())
            .env("SHMCOLL_SIZE", self.size.to_string())
            .stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        output.connect_rank(rank, &mut command).map_err(to_relay_error)?;
        self.descriptor_limit.restore_in(&mut command);

        // The rank inherits the affinity, so even its first page is allocated on its own NUMA node.
        self.cpu_shares.as_ref().map_or(Ok(()), |shares| pin_to_cpus(&shares[rank]))?;
        match children::set_parent_death_signal(&mut command).spawn() {
            Ok(child) => job.record_start(Pid::from_raw(child.id() as i32)),
            Err(cause) => {
                output.report(format_args!("cannot start {:?}: {cause}", self.command[0]));
                job.abort(if cause.kind() == ErrorKind::NotFound { 127 } else { 126 });
            }
        }
        self.cpu_shares.as_ref().map_or(Ok(()), |_| pin_to_cpus(&self.supervisor_cpus))
    }
}
