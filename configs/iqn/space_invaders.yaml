defaults: [/iqn/breakout, override /env: gymnax/space_invaders]
