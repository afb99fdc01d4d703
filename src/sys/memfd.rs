//! The memfd that backs a segment, and the byte-range locks on it that indicate which ranks are alive.

use std::fs::File;
use std::io;
use std::ops::Range;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::descriptor::move_above_stdio;
use super::retry_on_eintr;

/// What /proc/PID/fd shows for a file from [`create`].
pub const PROC_FD_TARGET: &str = "/memfd:shmcoll (deleted)";

/// An empty file that can be sealed and is closed by `exec`. Only /proc shows its `name`.
pub fn create_empty(name: &str) -> io::Result<File> {
    move_above_stdio(memfd_create(name, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?.into())
}

/// A sparse file whose length can never change. `len` must be within the file size limit.
pub fn create(len: usize) -> io::Result<File> {
    let file = create_empty("shmcoll")?;
    file.set_len(len as u64)?;
    nix::sys::stat::fchmod(&file, nix::sys::stat::Mode::from_bits_truncate(0o600))?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

/// Allocates the pages of `range`, so that accessing it cannot fail.
pub fn allocate(file: &File, range: Range<usize>) -> io::Result<()> {
    // Some kernels undo the whole call on a signal, so a long one might never finish under a timer.
    const STEP: usize = 256 << 10;
    let mut steps = range.clone().step_by(STEP).map(|start| start..range.end.min(start + STEP));
    steps.try_for_each(|step| change_pages(file, FallocateFlags::empty(), step))
}

/// Returns the pages of `range` to the system. It reads as zeros afterwards.
pub fn discard(file: &File, range: Range<usize>) -> io::Result<()> {
    change_pages(file, FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE, range)
}

fn change_pages(file: &File, flags: FallocateFlags, range: Range<usize>) -> io::Result<()> {
    Ok(retry_on_eintr(|| fallocate(file, flags, range.start as _, range.len() as _))?)
}

/// Locks `byte` until this process ends or closes any descriptor of the file. False if another holds it.
pub fn lock(file: &File, byte: usize) -> io::Result<bool> {
    match retry_on_eintr(|| fcntl(file, FcntlArg::F_SETLK(&make_write_lock(byte)))) {
        Ok(_) => Ok(true),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        Err(cause) => Err(cause.into()),
    }
}

/// The pid of the other process that has locked `byte`, or 0 if it is not visible in this PID namespace.
pub fn find_lock_holder(file: &File, byte: usize) -> io::Result<Option<u32>> {
    let mut lock = make_write_lock(byte);
    retry_on_eintr(|| fcntl(file, FcntlArg::F_GETLK(&mut lock)))?;
    Ok((lock.l_type != libc::F_UNLCK as libc::c_short).then_some(lock.l_pid.max(0) as u32))
}

fn make_write_lock(byte: usize) -> libc::flock {
    let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
    libc::flock { l_type, l_whence, l_start: byte as _, l_len: 1, l_pid: 0 }
}
