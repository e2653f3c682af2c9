//! The `burn-offload` program. It turns flags into a pipeline's requests, and its events into output.

#[cfg(feature = "cuda")]
mod cuda;
mod diffusion;
mod flags;
mod generate;
mod inputs;
mod inspect;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use diffusion::{image, video};

const EXAMPLES: &str = "\
Examples:
  burn-offload generate --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Name three rivers.'
  burn-offload generate --model unsloth/Qwen3-8B-GGUF:Q4_K_M --chat
  burn-offload image --model Tongyi-MAI/Z-Image-Turbo --prompt 'a red kite' --output kite.png
  burn-offload video --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --prompt 'a red kite' --output kite.mp4
  burn-offload inspect unsloth/Qwen3-8B-GGUF:Q4_K_M";

/// Runs language, picture and video models whose weights do not fit the GPU
#[derive(Parser)]
#[command(name = "burn-offload", version, propagate_version = true, after_help = EXAMPLES, max_term_width = 120)]
struct Program {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Get a reply from a language model, or hold a conversation
    Generate(Box<generate::Args>),
    /// Draw a picture from a prompt, with Z-Image or FLUX.1
    Image(Box<image::Args>),
    /// Make a video from a prompt, with Wan 2.1 or 2.2
    Video(Box<video::Args>),
    /// Tell a model's sizes and types, and whether it runs here, without downloading its weights
    Inspect(inspect::Args),
    /// Print the script that completes this program's flags in a shell
    #[command(after_help = "Example:\n  source <(burn-offload completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    #[cfg(feature = "cuda")]
    {
        // SAFETY: the program has started no thread yet.
        unsafe { cuda::adopt_packaged_toolkit() };
        cuda::show_compilations();
    }
    terminal::exit_with(|| match Program::parse().command {
        Command::Generate(args) => generate::run(*args),
        Command::Image(args) => image::run(&args),
        Command::Video(args) => video::run(&args),
        Command::Inspect(args) => inspect::run(&args),
        Command::Completions { shell } => {
            // clap_complete panics if it cannot write, as when its reader has gone.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Program::command(), "burn-offload", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    })
}
