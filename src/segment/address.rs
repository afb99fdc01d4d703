//! The path of a job's rendezvous socket, and the lock file that grants the right to listen on it.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::{AccessFlags, eaccess, geteuid};

use super::errors::{duplicate_rank_error, join_error};
use crate::sys::descriptor::move_above_stdio;
use crate::sys::stopwatch::Stopwatch;
use crate::sys::{process, socket};
use crate::{Error, Result};

const DIRECTORY_PREFIX: &str = "shmcoll-";
const LOCK_PREFIX: &str = ".shmcoll-";
const LOCK_SUFFIX: &str = ".lock";
/// How long to wait for a process that is removing the same lock file. That process may be stopped.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

pub enum Address {
    /// A file name in one of this user's private directories under `bases`.
    Private { bases: Vec<PathBuf>, file: String },
    /// A path that the caller chose.
    Exact(PathBuf),
    /// A path at which rank 0 has reported that it listens.
    Announced(PathBuf),
}

impl Address {
    /// The address for an arbitrary `name`. Each `kind` is a separate namespace.
    pub fn from_name(kind: &str, name: &str) -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        // TMPDIR comes last because it often differs between separately started processes.
        let bases = match variable("SHMCOLL_DIR") {
            Some(base) => vec![base],
            None => ["/tmp".into(), "/dev/shm".into()].into_iter().chain(variable("TMPDIR")).collect(),
        };
        Self::Private { bases, file: format!("{kind}-{}", compute_digest(name.as_bytes())) }
    }

    pub fn from_path(path: &Path) -> Result<Self> {
        let make_error = |reason| Error::invalid(format!("cannot join at {path:?}: {reason}"));
        let path = std::path::absolute(path).map_err(|_| make_error("the path is invalid"))?;
        if path.symlink_metadata().is_ok_and(|file| !file.file_type().is_socket()) {
            return Err(make_error("it exists and is not a socket"));
        }
        if !path.parent().is_some_and(Path::is_dir) {
            return Err(make_error("its directory does not exist"));
        }
        Ok(Self::Exact(path))
    }

    /// The paths at which rank 0 may be listening. Skips the unlikely ones unless `search_all` is set.
    pub fn list_candidates(&self, search_all: bool) -> Result<Vec<PathBuf>> {
        let (bases, file) = match self {
            Self::Exact(path) | Self::Announced(path) => return Ok(vec![path.clone()]),
            Self::Private { bases, file } => (bases, file),
        };
        if !bases.iter().any(|base| eaccess(base, AccessFlags::W_OK).is_ok()) {
            return Err(directory_error(bases));
        }
        let mut directories = Vec::new();
        for base in bases {
            let default_directory = base.join(format_directory_name());
            let is_usable = default_directory.symlink_metadata().ok().map(|found| is_private(&found));
            directories.extend((is_usable == Some(true)).then(|| default_directory.clone()));
            if search_all || is_usable == Some(false) {
                directories.extend(find_private_directories(base).filter(|path| *path != default_directory));
            }
        }
        Ok(directories.into_iter().map(|directory| directory.join(file)).collect())
    }

    /// The path at which this process would listen. Creates the private directory if it is missing.
    pub fn prepare_path(&self) -> Result<PathBuf> {
        match self {
            Self::Exact(path) | Self::Announced(path) => Ok(path.clone()),
            Self::Private { bases, file } => {
                let directory = bases.iter().find_map(|base| ensure_private_directory(base));
                Ok(directory.ok_or_else(|| directory_error(bases))?.join(file))
            }
        }
    }

    /// Binds the socket, and removes stale files that killed jobs have left in its directory.
    pub fn listen(&self) -> Result<Listener> {
        let path = self.prepare_path()?;
        // Stale files of other jobs do not keep this one from starting.
        let _ = path.parent().map(remove_stale_files);
        let make_error = |cause| Error::system(format!("listen at {path:?}"), cause);
        let lock = PathLock::acquire(&path).map_err(make_error)?.ok_or_else(|| duplicate_rank_error(0))?;
        if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
            // No other job holds the lock, but another program may be listening at `path`.
            if socket::connect(&path).is_ok() {
                return Err(join_error(format!("another program listens at {path:?}")));
            }
            fs::remove_file(&path).map_err(make_error)?;
        }
        Ok(Listener { socket: socket::listen(&path).map_err(make_error)?, path, _lock: lock })
    }
}

/// A listening socket whose file is removed on drop.
pub struct Listener {
    pub socket: UnixListener,
    pub path: PathBuf,
    _lock: PathLock,
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Exclusive ownership of a socket path, held as a lock on a file in the same directory.
pub struct PathLock {
    file: File,
    path: PathBuf,
}

impl PathLock {
    /// Returns `None` if another process holds the lock of `socket`.
    pub fn acquire(socket: &Path) -> io::Result<Option<Self>> {
        let path = get_lock_path(socket);
        let mut stopwatch = Stopwatch::start();
        while stopwatch.read() < REMOVAL_TIMEOUT {
            let file = open_lock_file(&path, true)?;
            if is_acquired(file.try_lock())? {
                // The previous holder may have unlinked the file after it was opened here.
                if file.metadata()?.nlink() > 0 {
                    return Ok(Some(Self { file, path }));
                }
            } else if is_acquired(file.try_lock_shared())? {
                // The conflicting lock was shared, so it is that of `remove_stale_files` and not a job's.
                file.unlock()?;
                std::thread::sleep(Duration::from_micros(100 + process::generate_random_id() % 400));
            } else {
                break;
            }
        }
        Ok(None)
    }
}

impl Drop for PathLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        let _ = self.file.unlock();
    }
}

fn get_lock_path(socket: &Path) -> PathBuf {
    let name = socket.file_name().unwrap_or_default().as_encoded_bytes();
    socket.with_file_name(format!("{LOCK_PREFIX}{}{LOCK_SUFFIX}", compute_digest(name)))
}

fn is_lock_name(name: &str) -> bool {
    let digest = name.strip_circumfix(LOCK_PREFIX, LOCK_SUFFIX);
    digest.is_some_and(|digest| digest.len() == 32 && is_hexadecimal(digest))
}

fn is_hexadecimal(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn open_lock_file(path: &Path, create: bool) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(create).truncate(false).mode(0o600);
    move_above_stdio(options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?)
}

fn is_acquired(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

/// Removes this user's lock files in `directory` that no job holds, and the sockets that they belong to.
fn remove_stale_files(directory: &Path) -> io::Result<()> {
    let (mut lock_paths, mut sockets_by_lock) = (Vec::new(), HashMap::new());
    for entry in directory.read_dir()?.flatten() {
        let Ok(file_type) = entry.file_type() else { continue };
        if file_type.is_socket() {
            sockets_by_lock.insert(get_lock_path(&entry.path()), entry.path());
        } else if file_type.is_file() && entry.file_name().to_str().is_some_and(is_lock_name) {
            lock_paths.push(entry.path());
        }
    }
    if lock_paths.is_empty() {
        return Ok(());
    }
    // Shared locks do not exclude a second remover, which could unlink a new job's files, so this lock does.
    // No job waits for it: any program may lock a directory.
    let directory_lock = move_above_stdio(File::open(directory)?)?;
    if is_acquired(directory_lock.try_lock())? {
        for lock_path in &lock_paths {
            let _ = remove_if_stale(lock_path, sockets_by_lock.get(lock_path));
        }
        directory_lock.unlock()?;
    }
    Ok(())
}

fn remove_if_stale(lock_path: &Path, socket: Option<&PathBuf>) -> io::Result<()> {
    let lock = open_lock_file(lock_path, false)?;
    if !is_acquired(lock.try_lock_shared())? {
        return Ok(());
    }
    let metadata = lock.metadata()?;
    if !is_owned(&metadata) || metadata.len() > 0 || metadata.nlink() == 0 {
        return Ok(());
    }
    if let Some(path) = socket
        && path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket() && is_owned(&file))
    {
        match socket::connect(path) {
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => fs::remove_file(path)?,
            Err(cause) => return Err(cause),
            // Another program has taken over the path.
            Ok(_) => {}
        }
    }
    fs::remove_file(lock_path)
}

fn format_directory_name() -> String {
    format!("{DIRECTORY_PREFIX}{}", geteuid())
}

fn is_owned(file: &fs::Metadata) -> bool {
    file.uid() == geteuid().as_raw()
}

fn is_private(file: &fs::Metadata) -> bool {
    file.is_dir() && is_owned(file) && file.mode() & 0o077 == 0
}

/// Finds or creates this user's directory under `base`, with a random suffix if the default name is taken.
fn ensure_private_directory(base: &Path) -> Option<PathBuf> {
    let create = |path: PathBuf| {
        let _ = DirBuilder::new().mode(0o700).create(&path);
        is_private(&path.symlink_metadata().ok()?).then_some(path)
    };
    let prefix = format_directory_name() + "-";
    let is_substitute = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    };
    create(base.join(format_directory_name()))
        .or_else(|| find_private_directories(base).filter(is_substitute).min())
        .or_else(|| create(base.join(format!("{prefix}{:x}", process::generate_random_id()))))
        .filter(|directory| eaccess(directory, AccessFlags::W_OK).is_ok())
}

/// This user's directories under `base`, with any random suffix and any uid in their names: in another user
/// namespace the same user has another uid.
fn find_private_directories(base: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let is_directory_name = |name: &str| {
        let rest = name.strip_prefix(DIRECTORY_PREFIX).unwrap_or_default();
        let (uid, suffix) = rest.split_once('-').unwrap_or((rest, ""));
        uid.parse::<u32>().is_ok() && is_hexadecimal(suffix)
    };
    (base.read_dir().into_iter().flatten().flatten())
        .filter(move |entry| entry.file_name().to_str().is_some_and(is_directory_name))
        .filter(|entry| entry.metadata().is_ok_and(|file| is_private(&file)))
        .map(|entry| entry.path())
        // All users that this namespace does not map appear as one uid, which may be this process's.
        .filter(|directory| eaccess(directory, AccessFlags::X_OK).is_ok())
}

fn directory_error(bases: &[PathBuf]) -> Error {
    let advice = "set SHMCOLL_DIR to a writable directory";
    join_error(format!("cannot make a private directory in {bases:?}: {advice}"))
}

/// 128-bit FNV-1a. Unlike the standard hasher, it is the same in every build.
fn compute_digest(bytes: &[u8]) -> String {
    let step = |hash: u128, &byte| (hash ^ u128::from(byte)).wrapping_mul((1 << 88) + 0x13b);
    format!("{:032x}", bytes.iter().fold(0x6c62272e07bb014262b821756295c58d, step))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    fn with_temp_directory(test: impl FnOnce(&Path)) {
        let base = std::env::temp_dir().join(format!("address-{:x}", process::generate_random_id()));
        fs::create_dir(&base).unwrap();
        test(&base);
        fs::remove_dir_all(base).unwrap();
    }

    #[test]
    fn falls_back_when_the_directory_name_is_taken() {
        with_temp_directory(|base| {
            std::os::unix::fs::symlink(base, base.join(format_directory_name())).unwrap();
            let address = Address::Private { bases: vec![base.into()], file: "job".into() };
            let listener = address.listen().unwrap();
            assert!(is_private(&listener.path.parent().unwrap().symlink_metadata().unwrap()));
            assert_eq!(address.list_candidates(false).unwrap(), std::slice::from_ref(&listener.path));
        });
    }

    #[test]
    fn short_and_long_paths_allow_one_listener_and_are_removed_on_drop() {
        with_temp_directory(|base| {
            for path in [base.join("short"), base.join("long".repeat(60))] {
                drop(socket::listen(&path).unwrap());
                let address = Address::from_path(&path).unwrap();
                let listener = address.listen().unwrap();
                assert_eq!(address.listen().err().unwrap().kind(), ErrorKind::Join);
                socket::connect(&path).unwrap();
                drop(listener);
                assert_eq!(base.read_dir().unwrap().count(), 0);
            }
        });
    }

    #[test]
    fn a_regular_file_is_not_replaced() {
        with_temp_directory(|base| {
            fs::write(base.join("notes"), "").unwrap();
            assert!(
                Address::from_path(&base.join("notes")).err().unwrap().to_string().contains("not a socket")
            );
        });
    }
}
