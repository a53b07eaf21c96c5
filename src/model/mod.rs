//! Plain values that the rest of the crate passes around. Nothing here does I/O.

pub(crate) mod delivery;
pub(crate) mod event;
pub(crate) mod failure;
pub(crate) mod filter;
pub(crate) mod found;
pub(crate) mod health;
pub(crate) mod letter;
pub(crate) mod outcome;
pub(crate) mod outlook;
pub(crate) mod policy;
pub(crate) mod settings;
pub(crate) mod state;
pub(crate) mod stats;
pub(crate) mod worker;
