# Dense layers alone hardly begin to learn this game in a million steps.
defaults: [/iqn/breakout, override /env: gymnax/asterix]
policy:
  model_cfg: {encoder: cnn}
train: {lr: 1.5e-3}
