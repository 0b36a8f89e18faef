//! What an operator sees and relies on.

pub mod advice;
pub mod audit;
pub mod cloned_file;
pub mod doctor;
pub mod export;
pub mod library;
pub mod screens;
pub mod state_deletion;
pub mod status;
pub mod team;
pub mod typed_tokens;
pub mod undo;
pub mod updates;
