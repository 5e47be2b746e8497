//! The run options for layer offload.

use hetrun_device::OffloadSettings;
use serde_json::{Value, json};

use super::values::size;

const DEPTH_MAX: usize = 1000;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Layer offload", about = None, long_about = None)]
pub(crate) struct OffloadOptions {
    /// Keep only the layers in use on each device [default: if the model would pass 80% of its memory]
    #[arg(long, global = true)]
    enable_tensor_offload: bool,

    /// Keep a GPU's offloaded layers in pinned memory [default: true]
    #[arg(long, global = true, value_name = "BOOL", action = clap::ArgAction::Set)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    tensor_offload_pin_memory: Option<bool>,

    /// How many layers are copied ahead; auto goes by the measured times [default: 1]
    #[arg(long, global = true, value_name = "N|auto", value_parser = depth)]
    tensor_offload_num_prefetch_layers: Option<Depth>,

    /// The most memory that the job may take on each GPU, and a model on each CPU device, as in 200MiB or 4gb
    #[arg(long, global = true, value_name = "SIZE", value_parser = size)]
    #[arg(help_heading = "Run options")]
    device_memory: Option<u64>,
}

impl OffloadOptions {
    /// Why an app with no model has no use for one of these that the user has given.
    pub(crate) fn objection_without_model(&self, may_have_gpus: bool) -> Option<String> {
        let options = [
            ("--enable-tensor-offload", self.enable_tensor_offload),
            ("--tensor-offload-pin-memory", self.tensor_offload_pin_memory.is_some()),
            (
                "--tensor-offload-num-prefetch-layers",
                self.tensor_offload_num_prefetch_layers.is_some(),
            ),
            ("--device-memory without GPUs", self.device_memory.is_some() && !may_have_gpus),
        ];
        let (name, _) = options.into_iter().find(|(_, is_given)| *is_given)?;
        Some(format!("{name} has no effect on an app with no model"))
    }

    /// Those that the user has given, under the names of `hetrun.torch.offload`'s arguments.
    pub(crate) fn given(&self) -> Value {
        let layers = |depth: Depth| depth.0.map_or(json!("auto"), Value::from);
        let all = [
            ("enable", self.enable_tensor_offload.then_some(Value::Bool(true))),
            ("device_memory", self.device_memory.map(Value::from)),
            ("prefetch", self.tensor_offload_num_prefetch_layers.map(layers)),
            ("pin_memory", self.tensor_offload_pin_memory.map(Value::from)),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    pub(crate) fn settings(&self) -> OffloadSettings {
        OffloadSettings {
            is_forced: self.enable_tensor_offload,
            pins_memory: self.tensor_offload_pin_memory.unwrap_or(true),
            depth: self.tensor_offload_num_prefetch_layers.map_or(Some(1), |depth| depth.0),
            budget_bytes: self.device_memory.map(|bytes| bytes as usize),
            soft_limit_bytes: None,
        }
    }
}

/// None for `auto`.
#[derive(Clone, Copy, Debug)]
struct Depth(Option<usize>);

fn depth(text: &str) -> Result<Depth, String> {
    match text.parse() {
        Ok(layers @ ..=DEPTH_MAX) => Ok(Depth(Some(layers))),
        _ if text == "auto" => Ok(Depth(None)),
        _ => Err(format!("expected auto or a number of layers from 0 to {DEPTH_MAX}")),
    }
}
