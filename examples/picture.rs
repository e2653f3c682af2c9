//! Draws a picture with Z-Image-Turbo, or with the pipeline that the first argument names.

use burn_offload_pipelines::{DiffusionOptions, DiffusionPipeline, DiffusionRequest, Error, Event};

fn main() -> Result<(), Error> {
    let model = std::env::args().nth(1).unwrap_or("Tongyi-MAI/Z-Image-Turbo".to_owned());
    let mut pipeline = DiffusionPipeline::load(DiffusionOptions::new(model), |_| {})?;

    let picture = pipeline.draw(&DiffusionRequest::new("a red kite"), |event| {
        if let Event::Step { done, total, time } = event {
            println!("Step {done} of {total} took {time:.1?}");
        }
    })?;
    picture.save("kite.png")
}
