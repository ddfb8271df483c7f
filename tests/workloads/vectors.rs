//! Keeps one vector, through Rust's allocator.

mod store {
    #[inline(never)]
    pub fn remember(length: usize) {
        std::hint::black_box(Vec::<u64>::with_capacity(length).leak());
    }
}

fn main() {
    let mut lines = std::io::stdin().lines();
    println!("ready");
    lines.next();
    store::remember(std::hint::black_box(500));
    println!("done");
    lines.for_each(drop);
}
