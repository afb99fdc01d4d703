//! An optional thread that advances requests while the program computes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use super::Communicator;
use crate::progress::{self, Endpoint};
use crate::transport::{Partners, StepContext, doorbell};
use crate::{Error, Result};

/// Advances this rank's requests, in all its groups, until it is dropped. It sleeps while none can make progress.
#[must_use = "the thread stops when this is dropped"]
pub struct ProgressThread {
    endpoint: Arc<Endpoint>,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Communicator {
    /// Starts a [`ProgressThread`]. Without one, requests advance only while a thread waits or tests.
    pub fn progress_thread(&self) -> Result<ProgressThread> {
        self.check()?;
        let (endpoint, stop) = (self.group.membership.endpoint.clone(), Arc::new(AtomicBool::new(false)));
        let (thread_endpoint, thread_stop) = (endpoint.clone(), stop.clone());
        let thread = std::thread::Builder::new()
            .name("shmcoll".into())
            .spawn(move || progress::run_progress_loop(&thread_endpoint, || thread_stop.load(Relaxed)));
        Ok(ProgressThread {
            endpoint,
            stop,
            thread: Some(thread.map_err(|cause| Error::system("start a progress thread", cause))?),
        })
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.endpoint.segment.is_inherited() {
            // The thread does not exist in a forked child.
            return std::mem::forget(thread);
        }
        self.stop.store(true, Relaxed);
        doorbell::wake_partners(&StepContext::new(&*self.endpoint, &self.endpoint.world), Partners::Empty);
        thread.into_iter().for_each(|thread| _ = thread.join());
    }
}
