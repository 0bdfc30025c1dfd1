//! Whole replicas on a paused clock, with a real Redis behind a virtual network. Only the network
//! and the time are simulated, and both follow the seed.

mod crowd;
mod fleet;
mod known;
mod link;
mod pools;
mod settlement;
mod steady;
mod traffic;
mod world;
