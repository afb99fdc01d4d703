//! A descriptor that the program may close, and reuse for a file of its own, without the library's knowledge.

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::unix::fs::MetadataExt;

/// A file that is modified and closed only while its descriptor still refers to it.
pub struct GuardedFile {
    file: ManuallyDrop<File>,
    identity: (u64, u64),
}

/// The device and inode of `file`.
pub fn read_identity(file: &File) -> io::Result<(u64, u64)> {
    file.metadata().map(|metadata| (metadata.dev(), metadata.ino()))
}

impl GuardedFile {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { identity: read_identity(&file)?, file: ManuallyDrop::new(file) })
    }

    /// The file, unless the program has closed its descriptor. Makes a system call.
    pub fn get(&self) -> io::Result<&File> {
        match read_identity(&self.file) {
            Ok(identity) if identity == self.identity => Ok(&self.file),
            _ => Err(io::Error::other("the program has closed the file descriptor of the shmcoll segment")),
        }
    }
}

impl Drop for GuardedFile {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}
