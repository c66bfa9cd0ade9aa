//! How often rankwise allocates, and how much.

mod allocator;
mod counts;
mod peaks;
