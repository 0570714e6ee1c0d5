"""From a raw data frame, with text, missing cells and any units, to a saved model. Needs pandas."""

import numpy as np
import pandas as pd

from nn_xp.sklearn import MLPRegressor, load, save

rng = np.random.default_rng(0)
homes = pd.DataFrame(
    {
        "area": rng.lognormal(4.5, 0.4, 2000),
        "built": rng.integers(1900, 2025, 2000),
        "district": rng.choice(["centre", "harbour", "hills"], 2000),
        "garden": rng.random(2000) < 0.4,
    }
)
per_area = homes["district"].map({"centre": 6000, "harbour": 4500, "hills": 3000})
price = homes["area"] * per_area + 40_000 * homes["garden"] + rng.normal(0, 20_000, 2000)
homes.loc[::10, "built"] = np.nan

model = MLPRegressor(random_state=0).fit(homes[:1500], price[:1500])
save("homes.safetensors", model)

model = load("homes.safetensors")
print(f"R2 on held-out rows: {model.score(homes[1500:], price[1500:]):.2f}")
mean, std = model.predict(homes[-3:], return_std=True)
print(homes[-3:].assign(price=price.round(-3), predicted=mean.round(-3), std=std.round(-3)))
