"""Commands that check the promise and measure speed: `python -m specjax.eval`."""
