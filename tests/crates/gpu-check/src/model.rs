//! A GPT-2 with random weights, and texts for it.

use std::fs;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::machine::Machine;
use crate::outcome::Outcome;

/// Each letter is one token.
const LETTERS: std::ops::RangeInclusive<char> = 'a'..='z';

/// The windows in a timed training step, and the tokens in each.
pub fn step_shape(machine: &Machine) -> [usize; 2] {
    machine.size([16, 1024], [2, 4])
}

/// Writes the folder `model`, with a small vocabulary that a CPU is quick with.
pub fn write_small(machine: &Machine) -> Outcome {
    write(machine, "model", LETTERS.count(), 128)?;
    write_text(machine, "short.txt", machine.size(512, 16))?;
    write_text(machine, "long.txt", machine.size(1 << 17, 16))
}

/// Writes the folder `gpt2` in the sizes of the published model, and `steps.txt` to train it on.
pub fn write_full(machine: &Machine) -> Outcome {
    let [windows, context] = step_shape(machine);
    write(machine, "gpt2", machine.size(50_257, 40), context)?;
    write_text(machine, "steps.txt", 4 * windows * context)
}

/// The report of training `gpt2`, and the time of a step.
pub fn time_steps(machine: &Machine, options: &str) -> Outcome<(Value, f64)> {
    let ([windows, context], steps) = (step_shape(machine), machine.size(10, 3));
    machine.time_rounds(&format!(
        "hetrun gpt2 train --model gpt2 --text steps.txt --context {context} --steps {steps} \
         --global-batch-size {windows} -o tuned --overwrite {options}"
    ))
}

pub fn write_text(machine: &Machine, name: &str, tokens: usize) -> Outcome {
    let mut random = SmallRng::seed_from_u64(2);
    let text: String = (0..tokens).map(|_| random.random_range(LETTERS)).collect();
    Ok(fs::write(machine.path(name), text)?)
}

fn write(machine: &Machine, folder: &str, vocabulary: usize, positions: usize) -> Outcome {
    let [layers, width, heads] = machine.size([12, 768, 12], [3, 8, 2]);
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
    let folder = machine.path(folder);
    fs::create_dir_all(&folder)?;
    safetensors::serialize_to_file(views, None, &folder.join("model.safetensors"))?;

    let config = json!({"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": heads,
        "vocab_size": vocabulary, "n_positions": positions});
    let tokens: Map<_, _> = LETTERS.zip(0..).map(|(it, token)| (it.into(), token.into())).collect();
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::write(folder.join("vocab.json"), Value::from(tokens).to_string())?;
    Ok(fs::write(folder.join("merges.txt"), "")?)
}
