//! A made-up GPT-2 on the GPUs: its results beside the CPU's, and how well its copies are hidden.

use std::fs;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::machine::Machine;
use crate::outcome::{Outcome, difference};

/// Each letter is one token.
const LETTERS: std::ops::RangeInclusive<char> = 'a'..='z';
/// The part of the copies' time that must be hidden, where computing takes longer than they do.
const OVERLAP_MIN: f64 = 0.9;

pub fn write_model(machine: &Machine) -> Outcome {
    let [layers, width, heads] = machine.size([12, 768, 12], [3, 8, 2]);
    let (vocabulary, positions) = (LETTERS.count(), 128);
    let mut shapes = vec![
        ("wte.weight".to_string(), vec![vocabulary, width]),
        ("wpe.weight".into(), vec![positions, width]),
    ];
    let mut add = |name: String, sizes: Vec<usize>| {
        shapes.push((format!("{name}.bias"), sizes[sizes.len() - 1..].into()));
        shapes.push((format!("{name}.weight"), sizes));
    };
    add("ln_f".into(), vec![width]);
    for layer in 0..layers {
        let parts: [(&str, &[usize]); 6] = [
            ("ln_1", &[1]),
            ("attn.c_attn", &[1, 3]),
            ("attn.c_proj", &[1, 1]),
            ("ln_2", &[1]),
            ("mlp.c_fc", &[1, 4]),
            ("mlp.c_proj", &[4, 1]),
        ];
        for (name, widths) in parts {
            add(format!("h.{layer}.{name}"), widths.iter().map(|count| count * width).collect());
        }
    }
    let mut random = SmallRng::seed_from_u64(1);
    let fill = |(name, shape): &(String, Vec<usize>)| {
        let mean = f32::from(name.contains("ln_") && name.ends_with("weight"));
        (0..shape.iter().product()).map(|_| mean + random.random_range(-0.05..0.05)).collect()
    };
    let values: Vec<Vec<f32>> = shapes.iter().map(fill).collect();
    let view = |((name, shape), values): (&(String, Vec<usize>), _)| {
        TensorView::new(Dtype::F32, shape.clone(), values).map(|view| (name.clone(), view))
    };
    let bytes = values.iter().map(|values| bytemuck::cast_slice(values));
    let views = shapes.iter().zip(bytes).map(view).collect::<Result<Vec<_>, _>>()?;
    let folder = machine.path("model");
    fs::create_dir_all(&folder)?;
    safetensors::serialize_to_file(views, None, &folder.join("model.safetensors"))?;

    let config = json!({"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": heads,
        "vocab_size": vocabulary, "n_positions": positions});
    let tokens: Map<_, _> = LETTERS.zip(0..).map(|(it, token)| (it.into(), token.into())).collect();
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::write(folder.join("vocab.json"), Value::from(tokens).to_string())?;
    fs::write(folder.join("merges.txt"), "")?;
    let mut text = |count| (0..count).map(|_| random.random_range(LETTERS)).collect::<String>();
    fs::write(machine.path("short.txt"), text(machine.size(512, 16)))?;
    Ok(fs::write(machine.path("long.txt"), text(machine.size(1 << 17, 16)))?)
}

/// The loss of scoring, and the losses and gradient norms of two steps.
fn figures(machine: &Machine, options: &str) -> Outcome<Vec<f64>> {
    let context = machine.size(64, 4);
    let common = format!("--model model --text short.txt --context {context} {options}");
    let score = machine.job(&format!("hetrun gpt2 score {common}"))?;
    let steps = "--steps 2 --global-batch-size 2 -o trained --overwrite";
    let train = machine.job(&format!("hetrun gpt2 train {common} {steps}"))?;
    let lists = ["losses", "grad_norms"].map(|name| train["result"][name].as_array());
    let all = lists.into_iter().flatten().flatten().chain([&score["result"]["loss"]]);
    Ok(all.map(|figure| figure.as_f64().unwrap_or(f64::NAN)).collect())
}

fn measure_overlap(machine: &Machine, gpu: &str) -> Outcome<String> {
    let context = machine.size(128, 4);
    let job = format!(
        "hetrun gpt2 score --model model --text long.txt --context {context} --devices {gpu}"
    );
    let resident = machine.job(&job)?;
    let offloaded = machine.job(&format!("{job} --enable-tensor-offload"))?;
    let number = |value: &Value| value.as_f64().ok_or("the report lacks a figure");
    let (device, plain_s) = (&offloaded["devices"][0], number(&resident["devices"][0]["busy_s"])?);
    let [copy_s, stall_s, bytes] =
        ["copy_s", "stall_s", "prefetch_bytes"].map(|name| number(&device["offload"][name]));
    let (copy_s, busy_s) = (copy_s?, number(&device["busy_s"])?);
    let overlap = 1.0 - stall_s? / copy_s;
    let finding = format!(
        "{:.0}% of {copy_s:.2} s of copies hidden, at {:.1} GB/s; {busy_s:.2} s, and {plain_s:.2} s without offload",
        100.0 * overlap,
        bytes? / copy_s / 1e9,
    );
    let is_missed = !machine.is_stand_in && copy_s < plain_s && overlap < OVERLAP_MIN;
    if is_missed { Err(finding.into()) } else { Ok(finding) }
}

pub fn run(machine: &mut Machine) {
    let mut expected = Vec::new();
    machine.check("gpt2 on the CPU", |machine| {
        write_model(machine)?;
        figures(machine, "--devices cpu").map(|found| expected = found).map(|()| String::new())
    });
    for gpu in machine.one_of_each().iter().map(ToString::to_string) {
        machine.check(&format!("gpt2, {gpu} beside the CPU"), |machine| {
            let options = format!("--devices {gpu} --reproducible");
            let resident = figures(machine, &options)?;
            if figures(machine, &format!("{options} --enable-tensor-offload"))? != resident {
                return Err("offload changes the result".into());
            }
            difference(&resident, &expected, 1e-3)
        });
        machine.check(&format!("overlap on {gpu}"), |machine| measure_overlap(machine, &gpu));
    }
}
