//! The terminal view: processes, then the lines of one, then the stacks of one of those.

mod draw;
mod screen;
mod view;

pub use screen::Screen;
pub use view::View;
