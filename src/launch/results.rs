//! Passes the results of forked ranks to the parent through one shared memfd, so that descriptor limits and
//! pipe capacity restrict neither the number of ranks nor the size of a result.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::children::SharedWords;
use crate::sys::memfd;
use crate::{Error, ErrorKind, Result};

pub struct ResultStore {
    /// The encoded `Result` of each rank, in any order.
    file: File,
    /// The end offset of `file`, followed by each rank's record.
    words: SharedWords,
}

impl ResultStore {
    pub fn new(size: usize) -> Result<Self> {
        let file = memfd::create_empty("rank-reports");
        let file = file.map_err(|cause| Error::system("create a file in memory", cause))?;
        Ok(Self { file, words: SharedWords::new(1 + 3 * size)? })
    }

    /// Whether `rank` has joined, and the offset and length of its result. All are initially zero.
    fn get_record(&self, rank: usize) -> &[AtomicU64; 3] {
        &self.words[1..].as_chunks().0[rank]
    }

    pub fn mark_joined(&self, rank: usize) {
        self.get_record(rank)[0].store(1, SeqCst);
    }

    pub fn has_joined(&self, rank: usize) -> bool {
        self.get_record(rank)[0].load(SeqCst) != 0
    }

    pub fn write<T: Serialize>(&self, rank: usize, result: Result<T>) -> Result<()> {
        let bytes = postcard::to_vec(&result).map_err(|cause| make_encoding_error(rank, cause))?;
        // If the destructor panics or exits, that is the rank's result.
        drop(result);
        let start = self.words[0].fetch_add(bytes.len() as u64, SeqCst);
        let written = self.file.write_all_at(&bytes, start);
        written.map_err(|cause| Error::system(format_args!("store the result of rank {rank}"), cause))?;
        let [_, offset, length] = self.get_record(rank);
        offset.store(start, SeqCst);
        length.store(bytes.len() as u64, SeqCst);
        Ok(())
    }

    /// The result of a rank that has exited, if it stored one.
    pub fn read<T: DeserializeOwned>(&self, rank: usize) -> Option<Result<T>> {
        let [_, offset, length] = self.get_record(rank).each_ref().map(|word| word.load(SeqCst));
        let mut bytes = vec![0; length as usize];
        (length > 0).then(|| match self.file.read_exact_at(&mut bytes, offset) {
            Ok(()) => postcard::from_bytes(&bytes).map_err(|cause| make_encoding_error(rank, cause))?,
            Err(cause) => Err(Error::system(format_args!("read the result of rank {rank}"), cause)),
        })
    }
}

fn make_encoding_error(rank: usize, cause: impl std::fmt::Display) -> Error {
    let message = format!("postcard cannot encode or decode the result of rank {rank}: {cause}");
    Error::naming(ErrorKind::InvalidArgument, [rank], message)
}
