//! Every flag protocol under loom. One binary, so that `weaken` can run them all.

mod ballot;
mod barrier;
mod broadcast;
mod calls;
mod doorbell;
mod exchange;
mod failure;
mod inbox;
mod messages;
mod recycled_buffers;
mod reduce;
mod slots;
mod transfers;
