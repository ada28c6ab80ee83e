defaults: [/iqn/breakout, override /env: gymnax/freeway]
