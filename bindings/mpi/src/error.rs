//! Errors, and the reasons for falling back to the host.

use std::io::Write;

use shmcoll::{Error, ErrorKind};

pub type CallResult<T = ()> = Result<T, CallError>;

/// All fields are word-sized, since `Ok` values that overlay smaller ones would be copied byte by byte.
#[repr(usize)]
pub enum CallError {
    /// Nothing has been sent, and the call is forwarded to the host.
    Fallback(Reason),
    /// The host returned this error code.
    Host(isize),
    Failed(Error),
}

pub const BAD_ARGUMENT: CallError = CallError::Fallback(Reason::BadArgument);

macro_rules! reasons {
    ($($name:ident = $text:literal,)*) => {
        /// Why a call falls back to the host.
        #[derive(Clone, Copy)]
        #[repr(usize)]
        pub enum Reason {
            $($name,)*
        }

        /// Indexed by [`Reason`].
        pub const REASONS: &[&str] = &[$($text,)*];
    };
}

reasons! {
    WarmUp = "new communicator",
    BeingFreed = "communicator being freed",
    Intercommunicator = "intercommunicator",
    OtherJob = "ranks of another job",
    OneRankPerNode = "one rank a node",
    SeveralNodes = "several nodes",
    RankOrder = "non-commutative across interleaved nodes",
    Operation = "operation not defined for the type",
    BadArgument = "invalid argument",
    DeviceMemory = "GPU-aware host",
    LateStart = "threads started without the C MPI_Init",
    SetupFailed = "set-up failed",
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Fallback(reason) => Error::new(ErrorKind::InvalidArgument, REASONS[reason as usize]),
            CallError::Host(code) => {
                Error::new(ErrorKind::System, format!("the host MPI returned error {code}"))
            }
            CallError::Failed(error) => error,
        }
    }
}

/// Prints a line to standard error with one write, so that the output of different ranks does not interleave.
pub fn print_message(message: impl std::fmt::Display) {
    _ = std::io::stderr().write_all(format!("shmcoll: {message}\n").as_bytes());
}
