//! The options of one rank for joining.

use std::sync::Arc;
use std::time::Duration;

use crate::sys::topology::Place;

#[derive(Clone)]
pub struct JoinOptions {
    /// How long to wait for the other ranks.
    pub timeout: Option<Duration>,
    /// Kernel copies are disabled for the job if this is false on any rank.
    pub kernel_copy: bool,
    /// Overrides the detected cache and NUMA node of this rank.
    pub place: Option<Place>,
    /// Overrides the detected NUMA node for this rank's memory.
    pub preferred_node: Option<u32>,
    /// Overrides the detection of oversubscription. If ranks disagree, true takes precedence.
    pub oversubscription_override: Option<bool>,
    /// Called at least every 30 ms while waiting. If it returns false, joining fails with `Interrupted`.
    pub keep_waiting: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

impl Default for JoinOptions {
    fn default() -> Self {
        Self {
            timeout: None,
            kernel_copy: true,
            place: None,
            preferred_node: None,
            oversubscription_override: None,
            keep_waiting: None,
        }
    }
}
