//! What a job is: its app, its input, its rounds and its options.

pub mod app;
pub mod attempt;
pub mod default_name;
pub mod description;
pub mod extents;
pub mod input;
pub mod launch_settings;
pub mod offload_options;
pub mod options;
pub mod output_file;
pub mod parts;
pub mod round;
pub mod store;
pub mod values;
pub mod watch;
