//! Fork detection, reads of another process's memory, and what /proc shows of processes.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use procfs_core::FromRead;
use procfs_core::process::Stat;

use super::memfd::PROC_FD_TARGET;
use super::read_text;

static FORK_COUNT: AtomicU64 = AtomicU64::new(0);

/// Distinguishes the process that created it from forked children that inherit it.
#[derive(Clone, Copy)]
pub struct ForkGuard(u64);

impl ForkGuard {
    pub fn new() -> io::Result<Self> {
        extern "C" fn count_fork() {
            FORK_COUNT.fetch_add(1, Relaxed);
        }
        // Counting twice is harmless, whereas a `Once` could be inherited in its locked state.
        static HAS_HANDLER: AtomicBool = AtomicBool::new(false);
        if !HAS_HANDLER.load(Relaxed) {
            // SAFETY: the handler only changes an atomic, which is allowed right after `fork`.
            match unsafe { libc::pthread_atfork(None, None, Some(count_fork)) } {
                0 => HAS_HANDLER.store(true, Relaxed),
                code => return Err(io::Error::from_raw_os_error(code)),
            }
        }
        Ok(Self(FORK_COUNT.load(Relaxed)))
    }

    #[inline]
    pub fn is_inherited(self) -> bool {
        FORK_COUNT.load(Relaxed) != self.0
    }
}

/// A random nonzero number, independent between calls and between processes.
pub fn generate_random_id() -> u64 {
    let mut value = 0u64;
    // SAFETY: the buffer has the 8 bytes that are asked for.
    unsafe { libc::getrandom((&raw mut value).cast(), 8, libc::GRND_NONBLOCK) };
    // The hash is a fallback in case `getrandom` is denied. Its keys alone would repeat in forked children.
    (value ^ RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))) | 1
}

/// A random number in private memory, with which readers verify that a pid still refers to this process.
pub struct Token {
    page: memmap2::MmapMut,
    value: u64,
}

impl Token {
    pub fn new() -> io::Result<Self> {
        let (mut page, value) = (memmap2::MmapMut::map_anon(8)?, generate_random_id());
        page.copy_from_slice(&value.to_ne_bytes());
        // SAFETY: this function owns the page, and the advice only zeroes it in forked children.
        unsafe { libc::madvise(page.as_mut_ptr().cast(), 8, libc::MADV_WIPEONFORK) };
        Ok(Self { page, value })
    }

    pub fn as_peer(&self) -> Peer {
        Peer { pid: std::process::id(), token_address: self.page.as_ptr() as usize, token: self.value }
    }
}

/// A process that holds a [`Token`].
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub pid: u32,
    pub token_address: usize,
    pub token: u64,
}

impl Peer {
    /// Whether the kernel lets this process read the peer's token.
    pub fn is_readable(self) -> bool {
        // SAFETY: `len` is 0, so nothing is written to the destination.
        unsafe { self.read(0, std::ptr::dangling_mut(), 0) }
    }

    /// Copies `len` bytes from `address` in the peer. Returns false if any is unreadable or the token
    /// differs.
    ///
    /// # Safety
    /// `destination` must be valid for writing `len` bytes.
    pub unsafe fn read(self, address: usize, destination: *mut u8, len: usize) -> bool {
        let make_iovec = |start: usize, iov_len| libc::iovec { iov_base: start as *mut _, iov_len };
        let make_iovecs = |token, data, data_len| [make_iovec(token, 8), make_iovec(data, data_len)];
        let mut copied_len = 0;
        loop {
            let (mut token, rest_len) = (0u64, len - copied_len);
            let local = make_iovecs(&raw mut token as usize, destination as usize + copied_len, rest_len);
            let remote = make_iovecs(self.token_address, address.wrapping_add(copied_len), rest_len);
            // SAFETY: it writes only to `token` and to the rest of `destination`.
            let read =
                unsafe { libc::process_vm_readv(self.pid as _, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
            if read < 8 || token != self.token {
                return false;
            }
            copied_len += read as usize - 8;
            if copied_len == len || read == 8 {
                return copied_len == len;
            }
        }
    }
}

/// The contents of /proc/`process`/stat, where `process` is a pid or "self".
pub fn read_stat(process: impl std::fmt::Display) -> Option<Stat> {
    Stat::from_file(format!("/proc/{process}/stat")).ok()
}

/// Every process that /proc shows.
pub fn iter_processes() -> impl Iterator<Item = Stat> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| read_stat(entry.file_name().to_str()?.parse::<u32>().ok()?))
}

/// The text after `key` in /proc/self/status.
pub fn read_status_field(key: &str) -> Option<String> {
    Some(read_text("/proc/self/status")?.lines().find_map(|line| line.strip_prefix(key))?.trim().to_owned())
}

/// An ancestor of this process.
pub struct Ancestor {
    pub pid: u32,
    /// The start time in clock ticks since boot, which distinguishes it from later processes with its pid.
    pub start_time: u64,
    /// The first 15 bytes of the name of its executable.
    pub name: String,
    environment: String,
}

impl Ancestor {
    /// Whether it has a segment open. Another user's process shows none.
    pub fn holds_segment(&self) -> bool {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", self.pid)).into_iter().flatten().flatten();
        descriptors.flat_map(|entry| entry.path().read_link()).any(|target| target == *PROC_FD_TARGET)
    }

    /// A variable that it was started with. Another user's process shows none.
    pub fn get_variable(&self, name: &str) -> Option<&str> {
        self.environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }
}

/// The parent, its parent and so on, as far as /proc shows them.
pub fn iter_ancestors() -> impl Iterator<Item = Ancestor> {
    let parent = read_stat(std::os::unix::process::parent_id());
    std::iter::successors(parent, |stat| read_stat(stat.ppid)).map(|stat| {
        let environment = read_text(format!("/proc/{}/environ", stat.pid)).unwrap_or_default();
        Ancestor { pid: stat.pid as u32, start_time: stat.starttime, name: stat.comm, environment }
    })
}

/// Equal in all processes under one running kernel. Empty where /proc hides it.
pub fn read_boot_id() -> String {
    read_text("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_fails_on_a_wrong_token_or_an_unmapped_address() {
        let token = Token::new().unwrap();
        let (source, mut copy) = ([7u8; 100], [0u8; 100]);
        // SAFETY: `copy` has 100 bytes.
        let mut read = |peer: Peer, address| unsafe { peer.read(address, copy.as_mut_ptr(), 100) };
        assert!(!read(Peer { token: 2, ..token.as_peer() }, source.as_ptr() as usize));
        assert!(!read(token.as_peer(), 8));
        assert!(read(token.as_peer(), source.as_ptr() as usize));
        assert_eq!(copy, source);
    }
}
