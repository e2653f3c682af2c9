//! Draws a picture with FLUX.1. The model is gated: accept its licence on the hub, and set
//! `HF_TOKEN`.

use burn_offload_pipelines::{Error, Event, ImageOptions, ImagePipeline, ImageRequest};

fn main() -> Result<(), Error> {
    let model = std::env::args().nth(1).unwrap_or("black-forest-labs/FLUX.1-dev".to_owned());
    let mut pipeline = ImagePipeline::load(ImageOptions::new(model), |_| {})?;

    let picture = pipeline.draw(&ImageRequest::new("a red kite"), |event| {
        if let Event::Step { done, total, time } = event {
            println!("Step {done} of {total} took {time:.1?}");
        }
    })?;
    picture.save("kite.png")
}
