"""Vision towers, which turn an image into the features that take its placeholders' places."""
