//! Connecting the ranks' standard output and error to the relays.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, PipeReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::{Arc, Weak};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::arguments::Arguments;
use super::events::create_nonblocking_pipe;
use super::relay::{Progress, Relay};
use crate::sys::guarded_file::read_identity;
use crate::sys::terminal;
use crate::{Error, ErrorKind, Result};

/// Descriptors that the supervisor needs besides those for the ranks' output.
const RESERVED_DESCRIPTORS: usize = 16;
/// The capacity of all pipes together. Past 64 MiB, Linux shrinks every new pipe of the user.
const TOTAL_PIPE_BYTES: usize = 16 << 20;
const DEFAULT_PIPE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Output {
    /// The relays until they start: that of standard error, then that of standard output if it differs.
    relays: Vec<Relay>,
    /// The control pipe of each relay, in the same order. Closing it tells the relay to finish.
    control_pipes: Vec<Arc<File>>,
    /// The master of each pseudoterminal, and the terminal that it stands for.
    terminals: Vec<(Weak<File>, Arc<File>)>,
    progress: Arc<Progress>,
    is_direct: bool,
    has_labels: bool,
    pipe_bytes: usize,
}

impl Output {
    pub fn new(arguments: &Arguments, size: usize, available_descriptors: usize) -> Result<Self> {
        let (has_labels, pipe_bytes) = (arguments.label, TOTAL_PIPE_BYTES / (2 * size));
        let is_direct = arguments.direct_output || (size == 1 && !has_labels);
        let mut output = Self { is_direct, has_labels, pipe_bytes, ..Self::default() };
        output.add_relays().map_err(to_relay_error)?;

        let required = size * output.relays.len() + RESERVED_DESCRIPTORS;
        if !is_direct && available_descriptors < required {
            let cause = format!(
                "the output of {size} ranks needs {required} file descriptors, and the hard limit \
                (ulimit -Hn) leaves {available_descriptors}"
            );
            if has_labels {
                return Err(Error::new(ErrorKind::System, format!("cannot apply --label: {cause}")));
            }
            output.report(format_args!("lines of different ranks may mix: {cause}"));
            output.is_direct = true;
        }
        Ok(output)
    }

    fn add_relays(&mut self) -> io::Result<()> {
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        // One stream for both keeps the order of a rank's output and errors.
        let has_stdout_relay = read_identity(&stderr)? != read_identity(&stdout)? && !self.is_direct;
        for destination in std::iter::once(stderr).chain(has_stdout_relay.then_some(stdout)) {
            let (reader, writer) = create_nonblocking_pipe()?;
            self.relays.push(Relay::new(destination, reader, self.progress.clone())?);
            self.control_pipes.push(writer.into());
        }
        Ok(())
    }

    /// Sets the standard output and error of `command`, which starts `rank`.
    pub fn connect_rank(&mut self, rank: usize, command: &mut Command) -> io::Result<()> {
        if !self.is_direct {
            let stderr = self.open_stream(0, rank)?;
            let stdout = if self.relays.len() > 1 { self.open_stream(1, rank) } else { stderr.try_clone() };
            command.stdout(stdout?).stderr(stderr);
        }
        Ok(())
    }

    /// Opens a stream from `rank` to a relay, and returns the rank's end.
    fn open_stream(&mut self, relay_index: usize, rank: usize) -> io::Result<OwnedFd> {
        let relay = &mut self.relays[relay_index];
        // A pseudoterminal keeps the rank's line buffering and colours. Without one, a pipe will do.
        let pty = terminal::open_pty_like(&*relay.destination);
        let is_terminal = pty.is_ok();
        let (reader, writer) = pty.or_else(|_| nix::unistd::pipe2(OFlag::O_CLOEXEC))?;
        let reader = Arc::new(File::from(reader));
        fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        if is_terminal {
            self.terminals.push((Arc::downgrade(&reader), relay.destination.clone()));
        } else if self.pipe_bytes < DEFAULT_PIPE_BYTES {
            let _ = fcntl(&reader, FcntlArg::F_SETPIPE_SZ(self.pipe_bytes as i32));
        }
        let label = if self.has_labels { format!("[{rank}] ") } else { String::new() };
        relay.merger.add_source(reader, label);
        Ok(writer)
    }

    /// Starts a thread for each relay. The returned pipe reaches end of file when all have finished.
    pub fn start_relays(&mut self) -> io::Result<PipeReader> {
        let (done_reader, done_writer) = io::pipe()?;
        let done_writer = Arc::new(done_writer);
        for (index, relay) in self.relays.drain(..).enumerate() {
            // The relay of standard error has nowhere to report its own failure.
            let error_pipe = (index > 0).then(|| self.control_pipes[0].clone());
            let done_writer = done_writer.clone();
            std::thread::Builder::new().spawn(move || {
                if let (Some(cause), Some(pipe)) = (relay.run(), error_pipe) {
                    write_message(&pipe, format_args!("cannot write to standard output: {cause}"));
                }
                drop(done_writer);
            })?;
        }
        Ok(done_reader)
    }

    /// Queues a line of the launcher's own for standard error. Does not block.
    pub fn report(&self, message: impl Display) {
        if let Some(pipe) = self.control_pipes.first() {
            write_message(pipe, message);
        }
    }

    pub fn resize_terminals(&self) {
        for (master, destination) in &self.terminals {
            if let Some(master) = master.upgrade() {
                terminal::copy_window_size(destination, master);
            }
        }
    }

    /// Tells the relays to write what remains and end.
    pub fn finish(&mut self) -> Arc<Progress> {
        self.control_pipes.clear();
        self.progress.clone()
    }
}

fn write_message(mut pipe: &File, message: impl Display) {
    let _ = pipe.write_all(format!("shmcoll: {message}\n").as_bytes());
}

pub fn to_relay_error(cause: io::Error) -> Error {
    Error::system("relay the ranks' output", cause)
}
