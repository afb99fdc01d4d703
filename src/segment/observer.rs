//! Read-only access to a running job from another process.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::unistd::Pid;

use super::layout::{self, Header, RankRecord};
use super::segment_file::{read_rank_count, read_word};
use crate::sys::{memfd, process_tree};
use crate::{Error, Result};

/// A job's segment, open for reading.
pub struct Observer {
    file: File,
    size: usize,
}

impl Observer {
    /// The jobs that process `pid` is in, or else those of its descendants, oldest first. There is at least one.
    pub fn open(pid: u32) -> Result<Vec<Self>> {
        let make_error = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound => Error::invalid(format!("there is no process {pid}")),
            _ => Error::system(format!("inspect process {pid}"), cause),
        };
        let own_segments = list_segments(std::process::id()).unwrap_or_default();
        let mut segments = list_segments(pid).map_err(make_error)?;
        if segments.is_empty() {
            for descendant in process_tree::list_descendants(Pid::from_raw(pid as i32), &[]) {
                segments.extend(list_segments(descendant.pid.as_raw() as u32).unwrap_or_default());
            }
        }
        if segments.is_empty() {
            return Err(Error::invalid(format!("process {pid} is in no shmcoll job")));
        }
        // Closing a second file descriptor would release this process's liveness lock.
        if segments.keys().any(|inode| own_segments.contains_key(inode)) {
            return Err(Error::invalid("a process cannot observe a job that it is in"));
        }
        segments.values().map(|fd_path| Self::from_file(File::open(fd_path).map_err(make_error)?)).collect()
    }

    fn from_file(file: File) -> Result<Self> {
        Ok(Self { size: read_rank_count(&file)?, file })
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The pid of `rank` in this PID namespace if it is visible, or else in its own. 0 until it attaches.
    pub fn pid(&self, rank: usize) -> u32 {
        let visible_pid = memfd::find_lock_holder(&self.file, rank).ok().flatten().filter(|&pid| pid != 0);
        visible_pid.unwrap_or_else(|| self.load(layout::record(rank) + offset_of!(RankRecord, pid)) as u32)
    }

    /// Whether `rank` has attached and still holds its liveness lock.
    pub fn is_alive(&self, rank: usize) -> bool {
        matches!(memfd::find_lock_holder(&self.file, rank), Ok(Some(_)))
    }

    /// Whether the ranks have yet to finish joining.
    pub fn is_joining(&self) -> bool {
        self.load(offset_of!(Header, join_state)) != super::join_state::JOINED
    }

    /// The word at `offset`, or 0 outside the segment. A concurrent store may cause a torn read.
    pub fn load(&self, offset: usize) -> u64 {
        read_word(&self.file, offset).unwrap_or(0)
    }

    /// As in [`Segment`](super::Segment).
    pub fn rank_area(&self, rank: usize) -> usize {
        layout::rank_area(rank)
    }
}

/// This user's jobs of this layout version, oldest first, without those that this process is in.
pub fn list_jobs() -> Vec<Observer> {
    let user = nix::unistd::geteuid().as_raw();
    let own_segments = list_segments(std::process::id()).unwrap_or_default();
    let segments: BTreeMap<_, _> = (fs::read_dir("/proc").into_iter().flatten().flatten())
        .filter(|process| process.metadata().is_ok_and(|process| process.uid() == user))
        .filter_map(|process| list_segments(process.file_name().to_str()?.parse().ok()?).ok())
        .flatten()
        .filter(|(inode, _)| !own_segments.contains_key(inode))
        .collect();
    segments.values().filter_map(|fd_path| Observer::from_file(File::open(fd_path).ok()?).ok()).collect()
}

/// The links in /proc to the segments of `pid`, by inode.
fn list_segments(pid: u32) -> io::Result<BTreeMap<u64, PathBuf>> {
    Ok((fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().map(|entry| entry.path()))
        .filter(|fd_path| fd_path.read_link().is_ok_and(|target| target.as_os_str() == memfd::PROC_FD_TARGET))
        .filter_map(|fd_path| Some((fd_path.metadata().ok()?.ino(), fd_path)))
        .collect())
}
